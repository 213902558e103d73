"""A Docker engine from Debian's packages, in namespaces of its own, with no way out. It needs root.

No image can be pulled, so a Debian tree with Python takes the base image's name. It has the wheels
that build peerward, and containers mount this Python's packages in place of installing them.
"""

import json
import os
import platform
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path

from support import ROOT, until

from peerward.core.files import whole_folder

CACHE = Path(sys.prefix, "docker-engine")
PACKAGES = "docker.io containerd runc tini iptables libip4tc2 libip6tc2 libxtables12 libnftnl11"
PACKAGES += " libnetfilter-conntrack3 libnfnetlink0 libmnl0 libdevmapper1.02.1"
BASE_IMAGE = (ROOT / "node/Dockerfile").read_text().partition("\nFROM ")[2].split()[0]
PIP = "PIP_NO_DEPS=1 PIP_INDEX_URL=file:///index PIP_BREAK_SYSTEM_PACKAGES=1"
# This is the version of the empty torch in the base image's index.
OTHER_TORCH = "2.99+other"
START = (
    "mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /opt && ip link set lo up && exec dockerd"
)


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not done.returncode, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def _unpack_engine(folder):
    call("apt-get", "download", *PACKAGES.split(), cwd=folder)
    for package in folder.glob("*.deb"):
        call("dpkg", "-x", package, folder)
    (folder / "usr/sbin/iptables").symlink_to("xtables-nft-multi")


def _make_base(folder):
    tree, release = folder / "tree", platform.freedesktop_os_release()["VERSION_CODENAME"]
    call("debootstrap", "--variant=minbase", "--include=python3-pip", release, tree)
    # The Dockerfile's own apt-get finds these already downloaded.
    call("chroot", tree, "apt-get", "update")
    call("chroot", tree, "apt-get", "install", "-dy", "--no-install-recommends", "gcc", "libc6-dev")
    (tree / "etc/apt/apt.conf.d/retries").write_text('Acquire::Retries "0";')
    call(
        sys.executable, "-m", "pip", "download", "hatchling", "--dest", wheels := folder / "wheels"
    )
    for name in ("torch", "torchvision"):
        with zipfile.ZipFile(wheels / f"{name}-{OTHER_TORCH}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{OTHER_TORCH}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {OTHER_TORCH}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")
    for wheel in list(wheels.iterdir()):
        page = tree / "index" / wheel.name.split("-")[0].replace("_", "-")
        page.mkdir(parents=True)
        (page / "index.html").write_text(f'<a href="{wheel.name}">it</a>')
        wheel.rename(page / wheel.name)
    # pip's NO_DEPS would also keep it from installing what hatchling needs.
    needs = [f"/{wheel.relative_to(tree)}" for wheel in tree.glob("index/*/*.whl")]
    needs = [wheel for wheel in needs if "torch" not in wheel]
    call(
        "chroot",
        tree,
        "pip",
        "install",
        "--break-system-packages",
        "--no-index",
        *needs,
        env={"PATH": os.defpath + ":/usr/sbin"},
    )
    call("tar", "-cf", folder / "base.tar", "-C", tree, ".")
    call("rm", "-r", tree)


def _cached(name, make):
    CACHE.mkdir(exist_ok=True)
    if not (CACHE / name).exists():
        with whole_folder(CACHE / name) as partial:
            make(partial)
    return CACHE / name


class Engine:
    def __init__(self, home, spawn, compose):
        engine, base = _cached("engine", _unpack_engine), _cached("base", _make_base)
        self.home, self._compose, self._group = home, compose, f"peerward-test-{os.getpid()}"
        libraries = [path for path in engine.glob("**/*-linux-gnu") if path.is_dir()]
        self.environment = {
            "PATH": os.pathsep.join(
                [f"{engine}/usr/bin", f"{engine}/usr/sbin", os.environ["PATH"]]
            ),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "XTABLES_LIBDIR": str(next(engine.glob("usr/lib/*/xtables"))),
            "DOCKER_HOST": f"unix://{home}/socket",
            "DOCKER_CONFIG": str(home / "client"),
            "DOCKER_BUILDKIT": "0",
        }
        settings = {
            "data-root": f"{home}/data",
            "exec-root": "/run/docker",
            "pidfile": f"{home}/pid",
            "deprecated-key-path": f"{home}/key.json",
            "hosts": [self.environment["DOCKER_HOST"]],
            "cgroup-parent": f"/{self._group}",
            "init-path": f"{engine}/usr/bin/tini-static",
        }
        (home / "daemon.json").write_text(json.dumps(settings))
        start = f"{START} --config-file {home}/daemon.json"
        self.daemon = spawn("unshare", "--net", "--mount", "sh", "-c", start, env=self.environment)
        until(lambda: "API listen" in self.daemon.text or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.daemon.text
        self.docker(
            "import",
            "--change",
            f"ENV {PIP} PIP_NO_BUILD_ISOLATION=0 PATH=/usr/local/bin:/usr/sbin:/usr/bin",
            base / "base.tar",
            BASE_IMAGE,
        )

    def docker(self, *arguments):
        return call("docker", *arguments, env=os.environ | self.environment)

    def compose(self, folder, *arguments):
        """Every service also mounts this Python's packages."""
        file, more = folder / "docker-compose.yml", self.home / "packages.json"
        mounted = {
            "volumes": [f"{sysconfig.get_path('purelib')}:/packages:ro"],
            "environment": {"PYTHONPATH": "/packages"},
        }
        command, environment = (self._compose, "-f", file), os.environ | self.environment
        names = call(*command, "config", "--services", env=environment).split()
        more.write_text(json.dumps({"services": dict.fromkeys(names, mounted)}))
        return call(*command, "-f", more, *arguments, env=environment)

    def state(self, container):
        return json.loads(self.docker("inspect", container))[0]

    def stop(self):
        self.daemon.terminate()
        self.daemon.wait(90)
        for group in Path("/sys/fs/cgroup").glob(f"**/{self._group}"):
            for each in [*filter(Path.is_dir, group.iterdir()), group]:
                with suppress(OSError):
                    each.rmdir()
