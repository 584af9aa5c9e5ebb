# SmolVLM learns to answer questions about photographs, with LoRA on its text model. The vision tower stays frozen.
#
#   export ORCH_STORE=s3://your-bucket/runs
#   orch data recipes/smolvlm_images.yaml              # where the images stand, and what they cost in tokens
#   orch launch recipes/smolvlm_images.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch launch recipes/smolvlm_images.yaml
name: smolvlm-images
model: HuggingFaceTB/SmolVLM-256M-Instruct   # or Qwen3.5, Qwen3-VL, Gemma 3, Gemma 4 or Mistral 3

data:
  path: trl-lib/llava-instruct-mix   # columns images, prompt and completion
  max_rows: 5000
  eval_fraction: 0.02
  max_image_pixels: 1048576          # 1,024 by 1,024: at most five tiles, and 320 tokens

limits:
  budget_usd: 5                      # over all attempts; the run saves and stops before it would spend more
