"""Tests how secrets are told from ordinary settings, and how they are redacted."""

import pytest

from orchestrator.text.cleaning import Redactor
from orchestrator.text.secrets import is_secret
from tests.fake_secrets import AWS_KEY_ID, GITHUB_TOKEN, HUB_TOKEN, PRIVATE_KEY

SECRET = {
    "MY_TOKEN": "hidden",
    "PGPASSWORD": "123456",
    "DB_PASS": "$uperman",
    "OPENAI_KEY": "a81f0c77d2",
    "HF_TOKEN_WRITE": "a81f0c77d2",
    "AWS_SECRET_ACCESS_KEY": "/Jalr/abc+defgh",
    "clientSecret": "tulip",
    "SLACK_WEBHOOK_URL": "https://chat.example/a81f",
    "DATABASE_URL": "postgres://me:p@ss@db.example/x",
    "CACHE": "redis://:tulip@db.example",
    "SOURCE": "https://bucket.example/a?X-Amz-Signature=a81f0c77d2",
    "ANYTHING": HUB_TOKEN,
    "SIGNER": PRIVATE_KEY,
    "PIP_INDEX_URL": "https://me@corp.example:tulip@packages.example/simple",
    "WAREHOUSE": "postgres://me:tu/lip@db.example/x",
    "S3_SECRET_KEY": "/Jalr" + "a1B2c" * 7,
    "AWS_SECRET": "/Jalr" + "a1B2c" * 7,
    "AUTH_HEADER": "Bearer " + "a81f" * 8,
    "SECRETKEY": "a81f0c77d2",
    "NEW_TOKEN": "a81f0c77d2",
    "ROWS": "https://data.example/a?token=3f2b8c1e-1234-4abc-9def-0123456789ab",
}
SETTINGS = {
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_TOKENS": "100000000",
    "MAX_TOKEN": "12",
    "PAD_TOKEN": "endoftext",
    "TOOL_TOKEN": "<|tool_call|>",
    "EOS_TOKEN_ID": "128009",
    "USE_AUTH_TOKEN": "true",
    "HF_TOKEN_PATH": "/run/hub",
    "GOOGLE_APPLICATION_CREDENTIALS": "/etc/account.json",
    "TEXT_KEY": "content_v2",
    "SSH_AUTH_SOCK": "/tmp/agent.123",
    "PWD": "/home/me",
    "GIT_AUTHOR_NAME": "someone",
    "MIRROR": "https://mirror.example:8080/a@b",
    "REPOSITORY": "ssh://git@host.example/a.git",
    "REVISION": "0123456789abcdef0123456789abcdef01234567",
    "API_KEY": "",
    "RESPONSE_TOKEN": "assistant",
    "TRAIN_TOKEN": "10B",
    "TOKEN_DATA": "s3://bucket/fineweb-10B",
    "ANSWER_KEY": "gpt4_answer",
    "RUN_KEY": "exp2024a",
}


def test_least_privilege_one_rule_tells_secrets_from_settings():
    assert {name for name, value in (SECRET | SETTINGS).items() if is_secret(name, value)} == set(SECRET)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("Cloning https://me:{}@git.example/a.git", "tulip"),
        ("Cloning https://{}@git.example/a.git", GITHUB_TOKEN),
        ("denied for {}.", AWS_KEY_ID),
        ("POST https://hooks.slack.com/services/{} failed", "T0/B0/a81f0c77d2"),
        ("curl -H 'Authorization: Bearer {}' host", "a81f0c77d2"),
        ("curl -s -u me:{} host", "tulip"),
        ("train.py --api-key {} --steps 3", "tulip"),
        ("export DB_PASSWORD='{}'", "two words"),
        ("Namespace(hub_token='{}', steps=3)", "a81f0c77d2"),
        ("GET /a?x=1&access_token={}&y=2", "a81f0c77d2"),
        ("wandb login {}", "a81f" * 10),
        ("wandb.login(key='{}')", "a81f" * 10),
        ("aws configure set aws_secret_access_key {}", "wJalr/" + "a81f" * 8),
        ("echo 'machine api.example login me password {}' > .netrc", "tulip"),
        ("ENV WANDB_API_KEY {}", "a81f" * 10),
    ],
)
def test_least_privilege_a_secret_is_redacted_by_its_shape_alone(line, secret):
    assert Redactor({}, ())(line.format(secret)) == line.format("[redacted]")


@pytest.mark.parametrize(
    "line",
    [
        "step 3 loss=0.31 tokens=8192 tokens/s: 1500 pad_token=<pad> eos_token_id=2",
        "    client = OpenAI(api_key=args.api_key, token=read_token(path))",
        "KeyError: 'input_ids'. Wrong password: try again",
        'pip install git+https://me:${GITHUB_TOKEN}@git.example/a --token "$HF_TOKEN" --max-tokens 20000000',
        "train.py --answer_key gpt4_answer --placeholder_token sks --token-data data/fineweb10B",
        "Fetching https://host.example:8443/@scope/a?key=shard_0001.jsonl for me@corp.example",
        "Set HF_TOKEN=hf_... or run `export MY_TOKEN=...`.",
    ],
)
def test_ordinary_output_stays_as_it_is(line):
    assert Redactor(SETTINGS, ())(line) == line


def test_least_privilege_the_password_of_a_url_is_redacted_by_itself_too():
    redact = Redactor({"DATABASE_URL": "postgres://me:tulip%2Fbed@db.example/x"}, ())
    assert redact("tulip/bed was refused by db.example") == "[redacted] was refused by db.example"
