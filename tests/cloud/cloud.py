"""Assembles the test cloud: four providers, a bucket, and laptops to use them from."""

import contextlib
import functools
import itertools
import json
import secrets
import shutil
import subprocess
import threading

import boto3

from tests.cloud import aws_api, lambda_api, runpod_api, verda_api
from tests.cloud.account import Account
from tests.cloud.bare import Bare
from tests.cloud.computers import RUNPOD_PORT, Laptop, boot_machine, wait_for_port
from tests.cloud.image import home_image
from tests.cloud.network import GATEWAY, Network
from tests.cloud.servers import json_api, self_signed, serve_dns, serve_http
from tests.s3 import is_refused

BUCKET = "bucket"
STORE = f"s3://{BUCKET}/runs"
S3_PORT = 9000
HOSTS = [lambda_api.HOST, verda_api.HOST, *aws_api.HOSTS]


class Cloud:
    """The test cloud, which runs inside a `with` block. Everything that it writes goes under `folder`."""

    def __init__(self, folder, minio_settings=None):
        self.folder, self._minio_settings = folder, minio_settings or {}
        self.runpod = runpod_api.RunPod("runpod", self._boot_machine)
        self.lambda_ = Account("lambda", self._boot_machine)
        self.aws = aws_api.Aws(self._boot_machine, self.serve, folder)
        self.verda = verda_api.Verda("verda", self._boot_machine)
        self.accounts = (self.runpod, self.lambda_, self.aws, self.verda)
        self.names_looked_up = set()  # Every name that any host has looked up in the DNS is added here.
        self.bucket_settings = {
            "ORCH_STORE_ENDPOINT": f"http://{GATEWAY}:{S3_PORT}",
            "ORCH_STORE_ACCESS_KEY_ID": f"id{secrets.token_hex(8)}",
            "ORCH_STORE_SECRET_ACCESS_KEY": f"bucket-key-{secrets.token_hex(12)}",
            "ORCH_STORE_REGION": "us-east-1",
        }
        self._laptops = itertools.count(1)
        self.bare = None

    def __enter__(self):
        self._image = home_image()
        self._certificate = self_signed(self.folder, HOSTS)
        with contextlib.ExitStack() as self._stack:
            self.network = self._stack.enter_context(contextlib.closing(Network()))
            with self.network.entered():
                self._start_servers()
                self._start_minio()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self.clear()
        self._stack.close()

    def make_bare(self, packages):
        """Makes later machines install what they need from the folder of wheels `packages`, and starts a hub."""
        with self.network.entered():
            self.bare = Bare(packages, self.serve)
        return self.bare

    def laptop(self, shared=(), providers=("runpod", "lambda"), bucket_on_aws=False):
        """Returns a new computer that has the keys of `providers` and of the bucket, and sees the `shared` folders."""
        aws = f"[default]\naws_access_key_id = {aws_api.USER_KEY_ID}\naws_secret_access_key = {self.aws.api_key}\n"
        keys = {
            "runpod": {".runpod/config.toml": f'[default]\napi_key = "{self.runpod.api_key}"\n'},
            "lambda": {".lambda_cloud/lambda_keys": f"api_key = {self.lambda_.api_key}\n"},
            "aws": {".aws/credentials": aws, ".aws/config": "[default]\nregion = us-east-1\n"},
            "verda": {".verda/config.json": json.dumps({"client_id": "id", "client_secret": self.verda.api_key})},
        }
        if "aws" in providers:
            self.aws.open()
        files = {path: text for provider in providers for path, text in keys[provider].items()}
        disk = self.folder / f"laptop-{next(self._laptops)}"
        settings = self.bucket_settings | {"ORCH_STORE": STORE}
        settings = {"ORCH_STORE": f"s3://{aws_api.BUCKET}/runs"} if bucket_on_aws else settings
        settings |= self.bare.hub_settings if self.bare else {}
        return Laptop(self.network, disk, self._image, self._certificate[0], files, settings, shared)

    @property
    def certificate(self):
        return self._certificate[0]

    def listed(self):
        """Returns the machines that the providers still list."""
        return [instance for account in self.accounts for instance in account.listed()]

    def created(self):
        """Returns every machine that was created, oldest first."""
        everything = (instance for account in self.accounts for instance in account.instances)
        return sorted(everything, key=lambda instance: instance.created_at)

    def invoice_usd(self):
        return sum(account.invoice_usd() for account in self.accounts)

    def preempt(self, instance, *, vanish=True):
        (account,) = (account for account in self.accounts if account.provider == instance.listing.provider)
        account.preempt(instance, vanish=vanish)

    def shut_down(self, instance, grace_s=30):
        """Shuts a machine down as systemd does: every process gets SIGTERM and SIGHUP, and then the power is cut."""
        # Inside the machine's own process namespace, -1 reaches nothing else.
        subprocess.run(instance.host.command(["bash", "-c", "kill -TERM -1; kill -HUP -1"]), check=True)
        timer = threading.Timer(grace_s, lambda: instance.state != "gone" and self.preempt(instance))
        timer.daemon = True
        timer.start()

    def refuses(self, key, operation, **request):
        """Returns whether MinIO refuses a request that is signed with a minted key."""
        with self.network.entered():
            session = boto3.Session(key.access_key, key.secret_key, key.token, "us-east-1")
            client = session.client("s3", endpoint_url=self.bucket_settings["ORCH_STORE_ENDPOINT"])
            return is_refused(client, operation, Bucket=BUCKET, **request)

    def disk_of(self, instance):
        """Returns the folder with all that a machine has written, which stays after the machine is gone."""
        return self.folder / f"{instance.listing.provider}-{instance.id}"

    def clear(self):
        """Removes every machine and fault, and empties the invoice."""
        for instance in self.listed():
            self.preempt(instance)
        for account in self.accounts:
            account.reset_faults()
            account.instances.clear()

    def objects(self, prefix=""):
        """Returns the bucket's keys under `prefix`."""
        with self.network.entered():
            pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
            return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def read(self, key):
        with self.network.entered():
            return self._s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, content):
        with self.network.entered():
            self._s3.put_object(Bucket=BUCKET, Key=key, Body=content)

    def delete(self, key):
        with self.network.entered():
            self._s3.delete_object(Bucket=BUCKET, Key=key)

    def serve(self, server):
        """Arranges for a running server to end along with the cloud."""
        self._stack.callback(server.server_close)
        self._stack.callback(server.shutdown)

    def _boot_machine(self, name, *boot_args):
        disk = self.folder / name
        return boot_machine(self.network, disk, self._image, self._certificate[0], *boot_args, self.bare)

    def _start_servers(self):
        runpod = self.runpod.respond
        by_host = {
            lambda_api.HOST: json_api(functools.partial(lambda_api.answer, self.lambda_), self.lambda_.api_key),
            verda_api.HOST: json_api(functools.partial(verda_api.answer, self.verda)),
        }
        self.serve(serve_dns(self.names_looked_up))
        self.serve(serve_http(RUNPOD_PORT, runpod))
        self.serve(
            serve_http(443, lambda request: by_host.get(request.host, self.aws.respond)(request), self._certificate)
        )

    def _start_minio(self):
        key_id = self.bucket_settings["ORCH_STORE_ACCESS_KEY_ID"]
        key = self.bucket_settings["ORCH_STORE_SECRET_ACCESS_KEY"]
        command = [shutil.which("minio"), "server", "--quiet", f"--address={GATEWAY}:{S3_PORT}", "."]
        settings = {"MINIO_ROOT_USER": key_id, "MINIO_ROOT_PASSWORD": key}
        settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        settings |= {"HOME": str(self.folder), "PATH": "/usr/bin:/bin"} | self._minio_settings
        data = self.folder / "minio"
        data.mkdir()
        with (self.folder / "minio.log").open("w") as log:
            # MinIO ends with the network's first process, like everything else there.
            self._minio = subprocess.Popen(
                self.network.switch.command(command, data),
                env=settings,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for_port(GATEWAY, S3_PORT)
        self._s3 = boto3.Session(key_id, key, region_name="us-east-1").client(
            "s3", endpoint_url=self.bucket_settings["ORCH_STORE_ENDPOINT"]
        )
        self._s3.create_bucket(Bucket=BUCKET)
