"""Which address leads where."""

from collections.abc import Callable
from functools import partial

from fedcore.console.coordinator import clients, queue, submitting, trail
from fedcore.console.web import Answer, Console, Visit
from fedcore.network.server.home import ServerHome

_Routes = dict[str, Callable[[ServerHome, Visit], Answer]]

_MENU = {"/": "Jobs", "/submit": "Submit", "/clients": "Clients", "/trail": "Audit trail"}
_PAGES: _Routes = {
    "/": queue.show_all,
    "/jobs/{id}": queue.show_one,
    "/jobs/{id}/report": queue.report,
    "/jobs/{id}/files/{file}": queue.spreadsheet,
    "/submit": submitting.ask_for_file,
    "/clients": clients.show_all,
    "/clients/{name}": clients.show_one,
    "/trail": trail.show,
    "/trail.json": trail.as_json,
    "/trail.csv": trail.as_csv,
}
_ACTIONS: _Routes = {
    "/jobs/{id}/start": queue.start,
    "/jobs/{id}/cancel": queue.cancel,
    "/submit": submitting.check_file,
    "/jobs": submitting.confirm,
    "/clients": clients.invite,
    "/clients/{name}/invite": clients.invite_again,
    "/clients/{name}/revoke": clients.revoke,
}


def console_of(home: ServerHome) -> Console:
    console = Console("Coordinator", home.settings.address, _MENU)
    for path, handler in _PAGES.items():
        console.page(path, partial(handler, home))
    for path, handler in _ACTIONS.items():
        console.action(path, partial(handler, home))
    return console
