"""The `fedmlx` command. Each command imports what it needs, so that those which need no MLX start at once."""

import sys

import typer

from fedmlx.cli import coordinating, dashboard, demo, doctor, inspecting, joining, setting_up, simulating
from fedmlx.errors import FedmlxError

app = typer.Typer(
    help="Federated learning for MLX: one model, trained on machines that keep their data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    setting_up.init,
    coordinating.coordinator,
    setting_up.invite,
    joining.client,
    simulating.simulate,
    inspecting.status,
    inspecting.history,
    dashboard.dashboard,
    inspecting.parameters,
    inspecting.export,
    setting_up.revoke,
    setting_up.rollback,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="fedmlx")
    except FedmlxError as error:
        sys.exit(f"error: {error}")
