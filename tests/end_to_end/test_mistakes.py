"""What a new user gets wrong on joining, and that doing as the message says mends it."""

from tests.support.processes import eventually


def test_no_broker_a_spent_invite_and_another_model_each_say_what_to_do(golden, processes, embedded):
    invite, expired = (processes.output("invite", ".", embedded, f"--expires={time}") for time in ("1h", "0.001s"))
    (golden / "other.py").write_text("from task import *\ntask = Task(lambda: nn.Linear(3, 2), task.loss)\n")
    other = processes.client(invite, "a", "--task=other:task")
    eventually(lambda: "is it, or the coordinator, running? Trying again" in other.output)

    processes.start("coordinator", ".", embedded)
    assert other.wait(60) == 1 and "Traceback" not in other.output
    assert "weight is trained float32 [2, 3] here but trained float32 [1, 3]" in other.output
    assert other.output.endswith("Use the same task on both\n")

    mended, late = processes.client(invite, "a"), (processes.client(invite, "b"), processes.client(expired, "c"))
    for client, fault in zip(late, ("is used up", "has expired"), strict=True):
        assert client.wait(60) == 1 and "Traceback" not in client.output
        assert client.output.endswith(f"the invite {fault}; ask for a new one from `fedmlx invite`\n")
    eventually(lambda: [client["online"] for client in processes.json("status", ".")["clients"]] == [True])
    assert mended.poll() is None
