"""Starts a real Kubernetes on one host of the test cloud. Its node has imitated GPUs, and runs real pods.

The user `me` may edit the namespace `team`, which enforces the `restricted` security standard, and may list nodes.
Every container sees this computer's /usr and Python, so the one image is tiny. Limits on resources are not enforced.
"""

import hashlib
import io
import json
import platform
import secrets
import shlex
import shutil
import tarfile
from pathlib import Path

from tests.cloud.computers import PATH, PYTHON
from tests.cloud.network import Layout
from tests.cloud.user import until
from tests.clusters.programs import DEBIAN, FOLDER, KUBERNETES, run_on

IMAGE, NAMESPACE, GPUS = "localhost/python:1", "team", 4
_PODS = "10.88.0.0/24"
_FOLDER = "/run/k"
_FILES = {
    "cni/10.conflist": {
        "cniVersion": "0.4.0",
        "name": "pods",
        "plugins": [
            {
                "type": "bridge",
                "bridge": "cni0",
                "isDefaultGateway": True,
                "ipam": {"type": "host-local", "subnet": _PODS},
            }
        ],
    },
    "kubelet.yaml": {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "protectKernelDefaults": True,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "1Mi"},
        "volumePluginDir": "/run/flex",
        "resolvConf": "",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    },
}
_CONTAINERD = f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_cgroup = true
cni = {{bin_dir = "{DEBIAN}/usr/lib/cni", conf_dir = "{_FOLDER}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{_FOLDER}/container.json"
options = {{BinaryName = "{_FOLDER}/bin/crun"}}
"""
_CRUN = f"""#!/bin/sh
LD_LIBRARY_PATH={DEBIAN}/usr/lib/{platform.machine()}-linux-gnu \\
    exec {DEBIAN}/usr/bin/crun --cgroup-manager=disabled "$@"
"""
# kubelet writes settings of the whole computer's kernel, and manages its cgroups. It is shown private copies of the
# first and a read-only view of the second. crun refuses to start if it finds both versions of cgroups.
_ISOLATE = """
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
for point in /sys/fs/cgroup /sys/fs/cgroup/*; do if mountpoint -q $point; then mount -o remount,bind,ro $point; fi; done
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=/run/$(basename ${setting%=*}); echo ${setting#*=} >$copy; mount --bind $copy /proc/sys/${setting%=*}
done
for folder in /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /
"""
_START = """
start() {{ setsid "$@" </dev/null &>/tmp/$1.log & }}
echo 1 >/proc/sys/net/ipv4/ip_forward
openssl genrsa -out accounts.key 2048 2>/dev/null
start etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --advertise-address={address} \\
    --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-key-file=accounts.key \\
    --service-account-signing-key-file=accounts.key --service-account-issuer=https://localhost \\
    --service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=InternalIP
start containerd -c containerd.toml
for _ in $(seq 300); do kubectl get --raw /readyz &>/dev/null && break; sleep 1; done
start kube-controller-manager --kubeconfig=admin --leader-elect=false --secure-port=0 \\
    --service-account-private-key-file=accounts.key --root-ca-file=certs/apiserver.crt \\
    --flex-volume-plugin-dir=/run/flex
start kube-scheduler --kubeconfig=admin --leader-elect=false --secure-port=0
ctr -n k8s.io images import image.tar
start kubelet --config=kubelet.yaml --kubeconfig=admin --node-ip={address}
kubectl create namespace team
kubectl label namespace team pod-security.kubernetes.io/enforce=restricted
kubectl -n team create rolebinding me --clusterrole=edit --user=me
kubectl create clusterrole see-nodes --verb=list --resource=nodes
kubectl create clusterrolebinding see-nodes --clusterrole=see-nodes --user=me
"""


class Kubernetes:
    def __init__(self, cloud, shared=()):
        self._tokens = {name: secrets.token_hex(16) for name in ("admin", "me")}
        files = {name: json.dumps(content) for name, content in _FILES.items()}
        files |= {"containerd.toml": _CONTAINERD, "bin/crun": _CRUN}
        files["tokens.csv"] = "{admin},admin,1,system:masters\n{me},me,2\n".format(**self._tokens)
        keep = [path for path in (*PYTHON, str(FOLDER), *map(str, shared)) if Path(path).is_relative_to("/tmp")]
        files = {f"{_FOLDER}/{name}": text for name, text in files.items()}
        self.host = cloud.network.add_host(Layout("node", str(cloud.folder / "node"), "/", keep=keep, files=files))
        folder = self.host.path(_FOLDER)
        (folder / "admin").write_text(self._kubeconfig("admin", f"{_FOLDER}/certs/apiserver.crt"))
        (folder / "image.tar").write_bytes(_image())
        container = json.loads(self.run("ctr oci spec"))
        container["mounts"] += [
            {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
            for path in ("/usr", "/etc/alternatives", *PYTHON)
        ]
        del container["process"]["rlimits"]
        (folder / "container.json").write_text(json.dumps(container))
        self.run(_ISOLATE + _START.format(address=self.host.address))
        cloud.network.switch.ip(f"route add {_PODS} via {self.host.address}")
        until(lambda: " Ready" in self.run("kubectl get node node", check=False), "the node")
        capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(GPUS)}}})
        self.run("kubectl label node node nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3")
        self.run(f"kubectl patch node node --subresource=status --type=merge -p {shlex.quote(capacity)}")
        until(self._is_ready, "the node's GPUs and the namespace")

    def _is_ready(self):
        node = json.loads(self.run("kubectl get node node -o json"))
        has_account = self.run("kubectl -n team get serviceaccount default", check=False)
        may_edit = self.run("kubectl -n team auth can-i create jobs --as=me", check=False).strip() == "yes"
        return (
            "nvidia.com/gpu" in node["status"]["allocatable"]
            and not node["spec"].get("taints")
            and has_account
            and may_edit
        )

    def run(self, script, check=True):
        """Runs a shell script on the node as the cluster's administrator, and returns its output."""
        path = f"{KUBERNETES}/bin:{PATH}:{DEBIAN}/usr/bin"
        return run_on(
            self.host, f"cd {_FOLDER}\n{script}", check, PATH=path, HOME=_FOLDER, KUBECONFIG=f"{_FOLDER}/admin"
        )

    def create(self, resource, *options):
        return self.run(f"echo {shlex.quote(json.dumps(resource))} | kubectl -n team create {shlex.join(options)} -f -")

    def let_in(self, user):
        """Gives a user's laptop kubectl, and a kubeconfig for `me`."""
        kube = user.laptop.home / ".kube"
        (kube / "bin").mkdir(parents=True)
        shutil.copy(KUBERNETES / "bin/kubectl", kube / "bin")
        (kube / "ca.crt").write_bytes(self.host.path(f"{_FOLDER}/certs/apiserver.crt").read_bytes())
        (kube / "config").write_text(self._kubeconfig("me", str(kube / "ca.crt")))
        user.laptop.env["PATH"] += f":{kube}/bin"
        return user

    def _kubeconfig(self, user, certificate):
        cluster = {"server": f"https://{self.host.address}:6443", "certificate-authority": certificate}
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "company",
                "clusters": [{"name": "company", "cluster": cluster}],
                "users": [{"name": user, "user": {"token": self._tokens[user]}}],
                "contexts": [{"name": "company", "context": {"cluster": "company", "user": user, "namespace": "team"}}],
            }
        )

    def items(self, kinds):
        return json.loads(self.run(f"kubectl -n team get {kinds} -o json"))["items"]

    def my_pods(self):
        """Returns the names of orch's running pods, in order of their names, which begin with their rank."""
        pods = [pod for pod in self.items("pods") if pod["status"]["phase"] == "Running"]
        return sorted(pod["metadata"]["name"] for pod in pods if pod["metadata"]["name"].startswith("orch-"))

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": NAMESPACE}}
        self.create(eviction, f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction")

    def neighbours_pod(self, name, gpus):
        """Starts another person's pod in the same namespace, and returns a function that says if it is untouched."""
        security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True}
        security |= {"runAsUser": 2000, "seccompProfile": {"type": "RuntimeDefault"}}
        container = {"name": "theirs", "image": IMAGE, "securityContext": security}
        container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
        self.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        self.run(f"kubectl -n team wait --for=condition=Ready pod/{name} --timeout=300s")
        state = self.items("pods")

        def status(pods):
            return [pod["status"]["containerStatuses"] for pod in pods if pod["metadata"]["name"] == name]

        return lambda: status(self.items("pods")) == status(state)

    def leftovers(self):
        """Returns the names of all that orch still has in the namespace."""
        names = self.run("kubectl -n team get jobs,pods,secrets,configmaps,services -o name").split()
        return [name for name in names if "orch-" in name]


def _image():
    """Returns an image, as a Docker archive, that has a static busybox and links into /usr. Its command sleeps."""
    layer = _archive(
        {"busybox": next(DEBIAN.glob("**/bin/busybox")).read_bytes()},
        {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")},
        folders=("tmp", "etc"),
    )
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/busybox", "sleep", "100000"], "Env": [f"PATH={PATH}", "UV_OFFLINE=1", "HF_HUB_OFFLINE=1"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    return _archive(files | {"layer.tar": layer})


def _archive(files, links=None, folders=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name in (*files, *(links or ()), *folders):
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = 0o1777 if name == "tmp" else 0o755, len(files.get(name, b""))
            if name not in files:
                entry.type, entry.linkname = (
                    (tarfile.DIRTYPE, "") if name in folders else (tarfile.SYMTYPE, links[name])
                )
            archive.addfile(entry, io.BytesIO(files.get(name, b"")))
    return content.getvalue()
