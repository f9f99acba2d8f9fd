"""Hands a run to a tracker's own client. The only argument names the client's package.

Requests come as JSON lines on standard input: the run's description, each entry of the log, and how the run ended.
Replies go to standard output, and whatever the client prints goes to standard error.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

# transformers keeps these as single values, and not as curves.
TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss")
# A scheduler sends these to every process of a job, and the trainer then saves and reports how the run ended.
STOPPING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


class Refusal(Exception):
    """A failure whose message is complete."""


def chart_of(name: str) -> tuple[str, str]:
    """transformers' group for a metric, and its name there."""
    return ("eval", name[len("eval_") :]) if name.startswith("eval_") else ("train", name)


class Wandb:
    """A run as transformers' WandbCallback makes it."""

    def __init__(self, wandb: Any, run: dict[str, Any]) -> None:
        settings = wandb.Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        config = {**run["parameters"], **run["metadata"]}
        # Any other way to name a project, such as `wandb init`, comes before transformers' default.
        project = wandb.setup().settings.project or "huggingface"
        try:
            self.run = wandb.init(project=project, name=run["name"], config=config, settings=settings)
        except wandb.errors.Error as error:
            # The class of such an error differs with the client's release.
            if not any(words in repr(error).lower() for words in ("authentication", "api key", "logged in")):
                raise
            remedy = "run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline"
            raise Refusal(f"W&B has no login that works; {remedy} ({error})") from error
        self.run.define_metric("train/global_step")
        self.run.define_metric("*", step_metric="train/global_step", step_sync=True)
        url = None if self.run.offline or self.run.disabled else self.run.url
        self.identity = {"run_id": self.run.id, "run_url": url}
        self.place = url or ("off, as WANDB_MODE asks" if self.run.disabled else os.path.dirname(self.run.dir))

    def record(self, step: int, numbers: dict[str, float]) -> None:
        self.run.summary.update({name: value for name, value in numbers.items() if name in TOTALS})
        curves = {"/".join(chart_of(name)): value for name, value in numbers.items() if name not in TOTALS}
        self.run.log({**curves, "train/global_step": step})

    def end(self, ending: str) -> None:
        # 255 is what the client itself reports after Ctrl-C.
        self.run.finish(exit_code={"finished": 0, "interrupted": 255}.get(ending, 1))


class Aim:
    """A run as Aim's callback for transformers makes it."""

    def __init__(self, aim: Any, run: dict[str, Any]) -> None:
        repo, experiment = run["settings"]["repo"], run["settings"]["experiment"]
        if not repo.startswith("aim://"):
            # Aim prepares a repository in another Python, which would import from the working folder.
            repo = os.path.abspath(repo)
            os.chdir(os.sep)
        self.run = aim.Run(
            repo=repo,
            experiment=experiment,
            system_tracking_interval=None,
            log_system_params=False,
            capture_terminal_logs=False,
        )
        if run["name"]:
            self.run.name = run["name"]
        self.run.set("hparams", run["parameters"], strict=False)
        if run["metadata"]:
            self.run.set("experiment_metadata", run["metadata"], strict=False)
        self.identity = {"run_hash": self.run.hash}
        self.place = f"{self.run.hash} in {repo}"

    def record(self, step: int, numbers: dict[str, float]) -> None:
        epoch = int(numbers.get("epoch", 0))
        for name, value in numbers.items():
            subset, _, rest = name.partition("_")
            name, context = (rest, {"subset": subset}) if subset in ("train", "eval") and rest else (name, {})
            self.run.track(float(value), name=name, context=context, step=step, epoch=epoch)

    def end(self, ending: str) -> None:
        # Aim's runs have no status.
        if ending != "finished":
            self.run.add_tag(ending)
        self.run.close()


class ClearMl:
    """A task as transformers' ClearMLCallback makes it."""

    def __init__(self, clearml: Any, run: dict[str, Any]) -> None:
        # `sdk.development.report_use_subprocess`. That process would not ignore signals, and takes long to end.
        clearml.Task._report_subprocess_enabled = False
        try:
            self.task = clearml.Task.init(
                project_name=run["settings"]["project"],
                task_name=run["settings"]["task"],
                # Otherwise it erases a recent task of the same name.
                reuse_last_task_id=False,
                output_uri=False,
                auto_connect_arg_parser=False,
                # The repository, its diff and the packages. This also leaves out the check for a newer client.
                auto_connect_frameworks={"detect_repository": False},
                auto_connect_streams=False,
                auto_resource_monitoring=False,
            )
        except clearml.backend_api.session.defs.MissingConfigError as error:
            remedy = "run `clearml-init`, or set CLEARML_OFFLINE_MODE=1"
            raise Refusal(f"ClearML has no server and credentials; {remedy}") from error
        self.task.set_parameters_as_dict({"Transformers": run["parameters"], "General": run["metadata"]})
        is_offline = clearml.Task.is_offline()
        uri = None if is_offline else self.task.get_output_log_web_page()
        self.identity = {"task_id": self.task.id, "task_uri": uri}
        self.place = uri or f"{self.task.get_offline_mode_folder()}.zip"

    def record(self, step: int, numbers: dict[str, float]) -> None:
        logger = self.task.get_logger()
        for name, value in numbers.items():
            if name in TOTALS or name == "epoch":
                logger.report_single_value(name, value)
            else:
                logger.report_scalar(*chart_of(name), value=value, iteration=step)

    def end(self, ending: str) -> None:
        self.task.flush(wait_for_uploads=True)
        if ending != "finished":
            # `close` marks a task as completed, over any earlier mark, unless its hook has seen an exception.
            cause = KeyboardInterrupt() if ending == "interrupted" else RuntimeError("the run failed")
            sys.excepthook(type(cause), cause, None)
        self.task.close()


CLIENTS: dict[str, type[Wandb | Aim | ClearMl]] = {"wandb": Wandb, "aim": Aim, "clearml": ClearMl}


def open_client(package: str, run: dict[str, Any]) -> Wandb | Aim | ClearMl:
    if importlib.util.find_spec(package) is None:
        raise Refusal(
            f"{sys.executable} has no package {package}; run `{sys.executable} -m pip install {package}`, or set "
            "FLASHOVER_PYTHON to a Python that has it"
        )
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return CLIENTS[package](importlib.import_module(package), run)


def take_pipes() -> tuple[TextIO, TextIO]:
    """The trainer's pipes, moved to where no client can prompt on them or print into them."""
    requests, replies = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def ignore_signals() -> None:
    for name in STOPPING:
        signal.signal(getattr(signal, name), signal.SIG_IGN)


def end_after_trainer(requests: TextIO, seconds: float) -> None:
    """Ends a client that hangs when no trainer is left to do so."""
    hangup = select.poll()
    hangup.register(requests, select.POLLHUP)
    hangup.poll()
    time.sleep(seconds)
    os.killpg(os.getpid(), signal.SIGKILL)


def messages(requests: TextIO) -> Iterator[dict[str, Any]]:
    # A trainer that is killed may leave half a line.
    return (json.loads(line) for line in requests if line.endswith("\n"))


def main() -> None:
    # Without a terminal, Ctrl-C does not reach the client, and it cannot ask for a password.
    with contextlib.suppress(PermissionError):
        os.setsid()
    requests, replies = take_pipes()
    has_failed = False

    def reply(**message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=replies, flush=True)

    @contextlib.contextmanager
    def reporting_failure() -> Iterator[None]:
        nonlocal has_failed
        try:
            yield
        except Exception as error:
            if not has_failed:
                reply(failed=str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}")
            has_failed = True

    incoming = messages(requests)
    run = next(incoming)
    # The trainer's own limit comes first, so that it can say what happened.
    threading.Thread(target=end_after_trainer, args=(requests, run["timeout_seconds"] + 5), daemon=True).start()
    with reporting_failure():
        client = open_client(sys.argv[1], run)
        # Only now, since a client may install handlers of its own.
        ignore_signals()
        reply(opened={"place": client.place, "identity": client.identity})
    if has_failed:
        return

    ending = "failed"
    for message in incoming:
        if "ending" in message:
            ending = message["ending"]
            break
        with reporting_failure():
            client.record(message["step"], message["numbers"])
    with reporting_failure():
        client.end(ending)


if __name__ == "__main__":
    main()
