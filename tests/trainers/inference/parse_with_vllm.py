"""`python parse_with_vllm.py CASES`: prints what the pinned vLLM's parsers make of each case, in its environment.

A case has the server's flags, and perhaps a tokenizer's folder with a prompt and an answer.
"""

import json
import sys


def parse(case, argument_parser):
    from transformers import AutoTokenizer
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    arguments = argument_parser.parse_args(case["flags"])
    validate_parsed_serve_args(arguments)
    if "tokenizer" not in case:
        return {"adapters": [(adapter.name, adapter.path) for adapter in arguments.lora_modules or ()]}
    tokenizer = AutoTokenizer.from_pretrained(case["tokenizer"])
    names = arguments.tool_call_parser, arguments.reasoning_parser
    kind = ParserManager.get_parser(*names, arguments.enable_auto_tool_choice, tokenizer=tokenizer)
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], tools=case["tools"])
    parser = kind(tokenizer, request.tools, chat_template_kwargs=arguments.default_chat_template_kwargs or {})
    request = parser.adjust_request(request)
    parser.set_prompt_token_ids(tokenizer.encode(case["prompt"], add_special_tokens=False))
    tokens = tokenizer.encode(case["answer"], add_special_tokens=False)
    skips_marks = case["marks_are_special"] and request.skip_special_tokens is not False
    text = tokenizer.decode(tokens, skip_special_tokens=skips_marks)
    reasoning, content, calls = parser.parse(text, request, enable_auto_tools=True, model_output_token_ids=tokens)
    calls = [(call.name, json.loads(call.arguments)) for call in calls or ()]
    return {"reasoning": (reasoning or "").strip(), "content": (content or "").strip(), "calls": calls}


if __name__ == "__main__":
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()  # Its flags have defaults that ask for a device.
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    results, argument_parser = [], make_arg_parser(FlexibleArgumentParser())
    with open(sys.argv[1]) as file:
        for case in json.load(file):
            try:
                results.append(parse(case, argument_parser))
            except (Exception, SystemExit) as error:
                results.append({"error": repr(error)})
    print(json.dumps(results))
