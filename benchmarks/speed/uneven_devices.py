"""What `client.overlap` and `client.seconds` gain. Run alone, it prints the first."""

import json
import shutil
import sys

import links
import ours
from measures import Measure, steady

LINE = links.Row(clients=2, megabytes=2, mbit=20, ms=40, rounds=6)
STEPS = 20


def rounds(steps: int, step_seconds: float, share: float) -> Measure:
    """Real processes, with the throttle between the clients and Mosquitto."""
    with ours.scratch() as place:
        port = ours.free_port()
        tables = {
            "broker": ours.broker(place, port, embedded=False),
            "rounds": {"total": LINE.rounds, "min_clients": LINE.clients},
            "client": {"steps": steps, "overlap": share},
            "options": {"megabytes": LINE.megabytes, "step_seconds": step_seconds},
        }
        lines = [f"{name}.{key} = {json.dumps(value)}" for name in tables for key, value in tables[name].items()]
        (place.folder / "fedmlx.toml").write_text("\n".join(['task = "paced:task"', *lines]))
        for module in ("idle.py", "paced.py"):
            shutil.copy(ours.HERE / module, place.folder)
        dialled = f"--set=broker.url=mqtt://127.0.0.1:{links.throttle(place, port, LINE)}"
        invite = place.output(*ours.FEDMLX, "invite", ".", f"--uses={LINE.clients}", dialled)
        agent = [*ours.FEDMLX, "client", f"--invite={invite}", "--task=paced:task", "--data=."]
        agents = [place.start(*agent, f"--name=c{n}", f"--home=c{n}") for n in range(LINE.clients)]
        links.watch(place, place.start(*ours.FEDMLX, "coordinator", "."), agents)
        history = ours.history(place)
    if [client["steps"] for row in history for client in row["clients"]] != [steps] * LINE.clients * LINE.rounds:
        sys.exit("not every client took every step of every round")
    return Measure(steady([row["finished"] for row in history]))


def overlap() -> dict[str, Measure]:
    """Travel is a whole round with next to no training. The steps are then made to take twice as long as that."""
    step_seconds = 2 * rounds(1, 0, 0).seconds / STEPS
    return {"no overlap": rounds(STEPS, step_seconds, 0), "overlap = 0.5": rounds(STEPS, step_seconds, 0.5)}


def seconds() -> dict[str, Measure]:
    """Virtual seconds to 80%, and not a round's. They are the same in every run."""
    sys.path.append(str(ours.HERE.parent))
    import fashion_mnist
    import uneven

    bench = fashion_mnist.Bench(fashion_mnist.FOLDER)
    return {way: Measure(uneven.time_to_80(bench, way)) for way in uneven.WAYS}


if __name__ == "__main__":
    plain, ahead = (measure.seconds for measure in overlap().values())
    print(f"{plain:.2f} s a round, and {ahead:.2f} s with overlap = 0.5: {plain / ahead:.2f} times the rounds an hour")
