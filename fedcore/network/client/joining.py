"""`fedcore client join`: makes a client's keys and policy, and trades an invitation for a certificate."""

import logging
import time
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from fedcore.api import jobfile
from fedcore.api.errors import InputError, RunError
from fedcore.network import certificates, channels, keyfiles
from fedcore.network import wire_pb2 as wire
from fedcore.network.client import home as files
from fedcore.network.client import link
from fedcore.network.frames import PROTOCOL
from fedcore.network.tokens import Invitation
from fedcore.privacy.policy import Policy
from fedcore.secagg.keys import Identity, digest
from fedcore.storage.homes import Home

log = logging.getLogger("fedcore")

WAIT_SECONDS = 60.0
_NEW_KEY = "tls.key.new"


def join(path: Path, token: str, data: Path, max_epsilon: float | None, auto_approve: bool) -> files.ClientHome:
    """A folder that has joined before keeps its policy, ledger, pinned peers and, if it still has it, its identity."""
    invitation = Invitation.from_token(token)
    if invitation.expires < time.time():
        expired = datetime.fromtimestamp(invitation.expires, UTC)
        raise InputError(f"TOKEN: this invitation expired on {expired:%Y-%m-%d at %H:%M} UTC.\nAsk for a new one.")
    if not data.exists():
        raise InputError(f"--data: {data} does not exist.\nGive the file or folder that the client app reads.")
    home, existed = Home(path), path.exists()
    _require_usable(home, invitation)
    text, policy = _policy(home, data.resolve(), max_epsilon, auto_approve)

    home.make()
    with home.running("client"):
        # The keys are saved first: if the answer is lost, asking again with the same ones succeeds.
        made = [name for name in (_NEW_KEY, files.IDENTITY_KEY) if not (path / name).exists()]
        for name in made:
            home.write(name, certificates.pem(certificates.new_key() if name == _NEW_KEY else Identity.generate()))
        try:
            certificate = _enrol(home, invitation)
        except InputError:
            for name in made if existed else [entry.name for entry in path.iterdir()]:
                (path / name).unlink()
            if not existed:
                path.rmdir()
            raise
        if text:
            # Only with a new policy: a ledger that has gone missing must never come back empty.
            files.open_ledger(policy, invitation.name, invitation.authority).create()
            home.write(files.POLICY, text.encode())
        home.write(files.AUTHORITY, certificates.pem(invitation.authority))
        home.write(files.CERTIFICATE, certificate)
        home.write(files.TLS_KEY, home.read(_NEW_KEY, "Join again."))
        settings = files.Settings(invitation.name, invitation.address, channels.host_of(invitation.address))
        home.write_record(files.SETTINGS, settings)
        (path / _NEW_KEY).unlink()
    return files.ClientHome(path)


def _require_usable(home: Home, invitation: Invitation) -> None:
    if (home.path / files.SETTINGS).exists():
        name = home.read_record(files.SETTINGS, files.Settings, "Delete it, and join again.").name
        if name != invitation.name:
            problem = f'this folder is "{name}", and the invitation is for "{invitation.name}"'
            raise InputError(f"{home.path}: {problem}.\nChoose another folder.")
    elif not (home.path / files.POLICY).exists() and not home.holds_only({_NEW_KEY, files.IDENTITY_KEY, files.LEDGER}):
        raise InputError(f"{home.path}: this is neither empty nor a client's folder.\nChoose a new folder.")


def _policy(home: Home, data: Path, max_epsilon: float | None, auto_approve: bool) -> tuple[str | None, Policy]:
    """The policy, and its text if it has yet to be written."""
    path = home.path / files.POLICY
    has_joined = any((home.path / name).exists() for name in (files.SETTINGS, "runs"))
    if not path.exists():
        if has_joined:
            # A new policy would come with a new budget.
            raise InputError(f"{path}: this file is missing.\nRestore it from a backup, and then join again.")
        if max_epsilon is not None and not 0 < max_epsilon < float("inf"):
            raise InputError(f"--max-epsilon: {max_epsilon} will not do.\nGive a positive number, such as 3.")
        source = {"path": str(data), "name": data.stem or "data", "ledger": files.LEDGER}
        text = files.draft_policy(dict(source), {"epsilon": max_epsilon}, {"auto_approve": auto_approve})
        try:
            return text, Policy.model_validate(jobfile.parse(text, str(path)), context={"folder": home.path})
        except ValidationError as error:
            raise InputError(jobfile.explain(error, str(path), text)) from None
    policy = jobfile.load(Policy, path, {})
    for flag, key, differs in (
        ("--data", "data.path", data != policy.data.path),
        ("--max-epsilon", "budget.epsilon", max_epsilon not in (None, policy.budget.epsilon)),
        ("--auto-approve", "jobs.auto_approve", auto_approve and not policy.jobs.auto_approve),
    ):
        if differs:
            raise InputError(
                f"{path}: {flag} differs from {key}, and joining again keeps the policy.\nEdit the file first."
            )
    if not policy.data.ledger.exists() and not has_joined:
        return jobfile.read_text(path), policy  # A policy written by hand, ahead of the first join.
    return None, policy


def _enrol(home: Home, invitation: Invitation) -> bytes:
    cure = "Delete it, and join again."
    request = certificates.signing_request(keyfiles.read_key(home, _NEW_KEY, certificates.Key, cure))  # type: ignore[type-abstract]
    identity = keyfiles.read_key(home, files.IDENTITY_KEY, Identity, cure)  # type: ignore[type-abstract]
    enrolment = wire.Enrolment(
        protocol=PROTOCOL,
        request=request,
        identity=identity.public_key().public_bytes_raw(),
        signature=identity.sign(digest("enrolment", request)),
    )
    address, deadline, pauses = invitation.address, time.monotonic() + WAIT_SECONDS, link.pauses()
    told = False
    while True:
        try:
            with (
                link.explained(address),
                channels.dial(address, channels.host_of(address), invitation.credentials) as channel,
            ):
                return link.ask_for_certificate(channel, "Enrol", enrolment)
        except link.Unreachable as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Cannot reach {address} ({error}).\nCheck that `fedcore server run` is running there, and that "
                    "this machine may dial out to it. The invitation is still good."
                ) from None
            if not told:
                log.info("Waiting up to %g s for the server at %s.", WAIT_SECONDS, address)
            told = True
            time.sleep(next(pauses))
