name: bins
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  path: train.jsonl
  max_image_pixels: 262144 # One tile of 512 by 512. Its processor would otherwise make 17 of every image.
eval:
  path: test.jsonl
  metric: number
  max_new_tokens: 16
