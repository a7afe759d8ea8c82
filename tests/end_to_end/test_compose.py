"""docker-compose.yml with no Docker engine: its own commands and files, as local processes."""

import getpass
import json
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from tests.dashboard.viewing import get
from tests.support.processes import ROOT, eventually, free_port, program


def test_the_services_train_a_model_with_no_manual_step(tmp_path, processes):
    command = [program("docker-compose"), "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["services"]
    port, dashboard, root = free_port(), f"127.0.0.1:{free_port()}", tmp_path / "srv"

    def local(text):
        """What the containers' file system and network would provide."""
        text = text.replace("listener 1883", f"user {getpass.getuser()}\nlistener {port} 127.0.0.1")
        text = text.replace("0.0.0.0:8470", dashboard).replace("127.0.0.1:8470", dashboard)
        text = text.replace("chown ", "echo chown ")  # only root may, and the broker here runs as this user
        return text.replace("/srv/", f"{root}/").replace("mosquitto:1883", f"127.0.0.1:{port}")

    for volume in (volume for service in services.values() for volume in service["volumes"]):
        target, source = Path(local(volume["target"])), Path(volume["source"])
        if volume["type"] == "volume":
            assert volume["target"] == f"/srv/{source}"  # so a folder that services share here is one volume there
            target.mkdir(parents=True, exist_ok=True)
        else:
            for file in [source] if source.is_file() else source.iterdir():
                copy = target / file.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(local(file.read_text()))

    path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(Path(program("mosquitto")).parent), os.environ["PATH"]]
    )
    started = {}

    def start(name):
        service = services[name]
        first, *rest = (local(word).replace("$$", "$") for word in service["command"])
        environment = os.environ | {"PATH": path} | {k: local(v) for k, v in service.get("environment", {}).items()}
        folder = local(service.get("working_dir", "/srv/"))
        started[name] = processes.spawn([shutil.which(first, path=path), *rest], cwd=folder, env=environment)

    def trained(total):
        eventually(lambda: f"round {total}/{total}" in started["coordinator"].output)
        return processes.json("history", root / "federation", "--state", root / "state")

    for name in TopologicalSorter({name: s.get("depends_on", ()) for name, s in services.items()}).static_order():
        service = services[name]
        for needed, how in service.get("depends_on", {}).items():
            assert how["condition"] == "service_completed_successfully"
            started[needed].succeeds()
        if "build" in service:
            assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        start(name)

    history = trained(20)
    assert [len(row["clients"]) for row in history] == [3] * 20 and history[-1]["metrics"]["auc"] > 0.75
    assert started["coordinator"].poll() is None and "u'fedmlx'" in started["mosquitto"].output
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 2

    token = (root / "state/dashboard.token").read_text()
    assert "fedmlx_round 20.0" in get(f"http://{dashboard}/metrics", Authorization=f"Bearer {token}").text
    kind, first, *rest = map(local, services["coordinator"]["healthcheck"]["test"])
    check = [shutil.which(first, path=path), *rest]
    assert kind == "CMD" and processes.spawn(check).wait() == 0

    # Mosquitto 2.0.20 warns of a password file that is open to others, or is not its own user's and group's.
    assert (root / "login/hashed").stat().st_mode & 0o777 == 0o600
    assert started["login"].output == "chown mosquitto:mosquitto hashed\n"
    assert "Future versions will refuse" not in started["mosquitto"].output

    # Docker stops every container as it restarts. It starts those with one of these policies, heedless of depends_on.
    lasting = [name for name, service in services.items() if service.get("restart") in ("always", "unless-stopped")]
    assert sorted(lasting) == ["campus", "city", "coast", "coordinator", "mosquitto"]
    for name in lasting:
        assert started[name].poll() is None  # or Docker would start it again and again
        assert name == "mosquitto" or "--stay" in " ".join(services[name]["command"]).split()
        started[name].terminate()
        started[name].wait()
    assert processes.spawn(check).wait() == 1
    settings = root / "federation/fedmlx.toml"
    settings.write_text(settings.read_text().replace("total = 20", "total = 21"))
    for name in lasting:
        start(name)
    assert trained(21)[:20] == history
