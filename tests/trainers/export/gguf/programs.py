"""Runs the real llama.cpp and Ollama beside a test, and builds a tiny model that llama.cpp can convert."""

import io
import json
import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from orchestrator.models.files import model_file
from orchestrator.system.ports import free_port
from orchestrator.system.processes import process_group
from tests.conformance.checkpoints import write_checkpoint
from tests.renting_model import BASE
from tests.support import wait_until
from trainers.export.gguf import install

CHATML = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|done|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = Path(__file__).parents[4] / "recipes/quickstart.jsonl"


def sentencepiece_tokenizer(*, legacy=False):
    """Returns a tokenizer that SentencePiece has trained, in the form that transformers gives Llama 2's.

    A `legacy` one puts a space before the text after every special token. llama.cpp does not know `<|done|>` as a stop.
    """
    import sentencepiece
    from transformers.convert_slow_tokenizer import generate_merges

    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=_TEXT, model_writer=(model := io.BytesIO()), vocab_size=446, **options
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    vocabulary = {trained.id_to_piece(number): number for number in range(trained.vocab_size())}
    merges = generate_merges(vocabulary, [(piece, trained.get_score(number)) for piece, number in vocabulary.items()])
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|done|>")
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    return tokenizer


def write_convertible_model(name, folder, template=CHATML, *, legacy=False, **changes):
    """Writes a tiny model of this architecture, and returns its folder. Qwen and GPT get SmolLM2's tokenizer."""
    if name.startswith(("qwen", "gpt")):
        paths = (model_file(BASE, None, file) for file in ("tokenizer.json", "tokenizer_config.json"))
        return write_checkpoint(name, folder, {path.name: path.read_bytes() for path in paths}, **changes)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    files = {
        "tokenizer.json": sentencepiece_tokenizer(legacy=legacy).to_str().encode(),
        "tokenizer_config.json": json.dumps(config | ({"chat_template": template} if template else {})).encode(),
    }
    return write_checkpoint(name, folder, files, **changes)


@contextmanager
def _serving(command, port, health, **options):
    with (
        process_group(command, **options),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        client.timeout = 300

        def is_up():
            with suppress(httpx.TransportError):
                return client.get(health).is_success

        wait_until(is_up, command[0])
        yield client


def llama_server(model, *flags):
    """Starts llama.cpp's server as the model card says. Its block gets a client."""
    port = free_port()
    command = [install.installed().server, "--model", model, "--offline", "--host", "127.0.0.1", "--port", port]
    return _serving([*command, "--ctx-size", 2048, "--threads", 1, *flags], port, "/health", stderr=subprocess.DEVNULL)


class Ollama:
    def __init__(self, client, env):
        self._client, self._env, self.url = client, env, client.base_url

    def run(self, command, folder):
        subprocess.run(command, cwd=folder, env=self._env, check=True, capture_output=True)

    def create(self, name, folder):
        self.run(["ollama", "create", name], folder)

    def chat(self, name, messages, **request):
        """Returns the reply to a chat that is answered greedily, and otherwise with the Modelfile's settings."""
        options = {"temperature": 0, "num_predict": 60, "num_thread": 1}
        body = {"model": name, "messages": messages, "stream": False, "options": options, **request}
        return self._client.post("/api/chat", json=body).json()


@contextmanager
def running_ollama(home):
    port = free_port()
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _serving(["ollama", "serve"], port, "/api/version", env=env, stderr=subprocess.DEVNULL) as client:
        yield Ollama(client, env)
