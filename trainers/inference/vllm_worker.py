"""`python vllm_worker.py FLAG...`: answers prompts in vLLM's own environment, where nothing of orch can be imported.

Each line of its input is a call in JSON. Each line of its output is the number of answers that are done, or at last the
answers. A call with a new version first reads the weights again. The first line says that the model is loaded.
"""

import json
import os
import sys
import time
from typing import Any

_REPORT_EVERY_S = 5.0


def main() -> None:
    # vLLM and its libraries print to the standard output, so that becomes the log.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import RequestOutputKind
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    print(0, file=replies)
    version = 1
    for call in map(json.loads, sys.stdin):
        if call["version"] != version and call["adapter"]:
            engine.remove_lora(version)
        elif call["version"] != version:
            engine.collective_rpc("reload_weights")
        version = call["version"]
        engine.reset_prefix_cache()  # A machine that resumes the job has none either, and it affects rounding.
        adapter = LoRARequest(f"trained-{version}", version, call["adapter"]) if call["adapter"] else None
        for index, (prompt, seed) in enumerate(zip(call["prompts"], call["seeds"], strict=True)):
            settings = SamplingParams(
                **call["settings"], seed=seed, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
            )
            engine.add_request(str(index), {"prompt_token_ids": prompt}, settings, lora_request=adapter)
        answers: dict[int, Any] = {}
        reported_at = time.monotonic()
        while engine.has_unfinished_requests():
            for output in (output for output in engine.step() if output.finished):
                answer = output.outputs[0]
                answers[int(output.request_id)] = list(answer.token_ids), answer.cumulative_logprob
            if time.monotonic() - reported_at > _REPORT_EVERY_S:
                print(len(answers), file=replies)
                reported_at = time.monotonic()
        print(json.dumps([answers[index] for index in range(len(call["prompts"]))]), file=replies)


if __name__ == "__main__":
    main()
