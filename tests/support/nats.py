"""A real nats-server cluster that speaks MQTT, with every listener on loopback."""

from tests.support.mosquitto import listening
from tests.support.processes import eventually, free_port, program


def cluster(processes, size=3):
    """Each node's process, by its MQTT address."""
    ports = set()
    while len(ports) < 3 * size:
        ports.add(free_port())
    own, routes, mqtt = (sorted(ports)[start::3] for start in range(3))
    peers, nodes = [f"nats://127.0.0.1:{port}" for port in routes], {}
    for n in range(size):
        (settings := processes.folder / f"nats-{n}.conf").write_text(
            f'server_name: node{n}\nlisten: "127.0.0.1:{own[n]}"\n'
            f'jetstream {{ store_dir: "{processes.folder / f"nats-{n}"}" }}\n'
            f'cluster {{ name: fedmlx, listen: "127.0.0.1:{routes[n]}", routes: {peers} }}\n'
            f'mqtt {{ listen: "127.0.0.1:{mqtt[n]}" }}\n'
        )
        nodes[f"mqtt://127.0.0.1:{mqtt[n]}"] = node = processes.spawn([program("nats-server"), "-c", settings])
        listening(node, mqtt[n])
    eventually(lambda: any("metadata leader" in node.output for node in nodes.values()))
    return nodes
