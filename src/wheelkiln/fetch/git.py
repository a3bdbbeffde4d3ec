"""One commit of a git repository as plain files, the same on every OS and under any git settings."""

import os
import re
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from wheelkiln.fetch import network
from wheelkiln.fetch.download import Downloader, not_cached
from wheelkiln.model.axes import THIS_PLATFORM
from wheelkiln.system.children import Completed, capture, child_env, run
from wheelkiln.system.errors import InputError, KilnError, Unreachable
from wheelkiln.system.secrets import Address, redact
from wheelkiln.system.text import decode_output
from wheelkiln.toolchains import conda

_HOST = r"(?:[\w.-]+|\[[\w:.%]+\])(?::\d*)?"
_USER, _PASSWORD = "WHEELKILN_GIT_USER", "WHEELKILN_GIT_PASSWORD"
# printf is built into the shell, so no process has the values as arguments.
_HELPER = (
    f"""!f() {{ test "$1" != get || printf 'username=%s\\npassword=%s\\n' "${_USER}" "${_PASSWORD}"; }}; f"""
)

MAX_SUBMODULE_DEPTH = 8
GREETING_SECONDS = 15.0  # git itself waits minutes for a host that drops packets
PAUSES = (0.5, 2.0)

# The files as they were committed: no line-end conversion, LFS, or export rules.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding -export-ignore -export-subst\n"
_SETTINGS = (
    "core.quotepath=false",
    "http.lowSpeedLimit=100",
    "http.lowSpeedTime=60",
    "gc.auto=0",
    "core.fsmonitor=false",
    "maintenance.auto=false",
)
# Set inside git's hooks, where they would point every command at the user's own repository.
_DROPPED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")

_PASSING = re.compile(
    r"error: (408|429|5\d\d)|early EOF|RPC failed|hung up"
    r"|reset by peer|Empty reply|transfer closed|too slow"
)
_NO_ANSWER = re.compile(
    r"unable to access|not valid: |Could not resolve|unable to (connect|look up)|connect to host|timed out"
)
_NO_LOGIN = r"Authentication failed|could not read (Username|Password)"
_CAUSES = {
    r"certificate|SEC_E_UNTRUSTED": network.UNTRUSTED_FIX,
    rf"{_NO_LOGIN}|Permission denied|\b407\b": (
        "Check the address. If it needs a password, give that to git's credential helper, or in the URL."
    ),
    r"No space left": "Free some space, for example with `wheelkiln cache prune`, and run it again.",
}
_CHECK_THE_PIN = "Check the pin, and that any mirror is up to date."


def export(
    url: str, commit: str, target: Path, downloader: Downloader, *, submodules: bool, depth: int = 0
) -> None:
    """Write the files of a commit to `target`."""
    from wheelkiln.fetch.archives import unpack

    own = Remote.parse(url)
    what = f"{redact(own.address)} at {commit}"
    with downloader.cache.scratch() as folder:
        with downloader.reporter.step(f"Fetch {what}"):
            repository = connected(url, what, folder, downloader)
            repository.fetch(commit)
        archive = folder / f"{commit[:12]}.tar"
        repository.output("archive", "--format=tar", f"--output={archive}", commit)
        unpack(archive, target)
        children = repository.submodules(commit) if submodules else []
    for path, child_url, child_commit in children:
        if depth >= MAX_SUBMODULE_DEPTH:
            raise KilnError(f"{what}: submodules nest deeper than {MAX_SUBMODULE_DEPTH}.", "Check the pin.")
        export(
            _child_address(own, child_url),
            child_commit,
            target / path,
            downloader,
            submodules=True,
            depth=depth + 1,
        )


def commit_of_tag(url: str, tag: str, downloader: Downloader) -> str:
    """What the tag names at this moment. Nothing is fetched."""
    shown, ref = redact(Remote.parse(url).address), f"refs/tags/{tag}"
    with downloader.cache.scratch() as folder:
        listing = connected(url, f"{shown} at {tag}", folder, downloader).ask(ref, f"{ref}^{{}}")
    commits = {name: commit for commit, name in re.findall(r"^(\w{40,})\t(\S+)$", listing, re.MULTILINE)}
    if ref not in commits:
        raise KilnError(f"{shown} does not have the tag {tag}.", _CHECK_THE_PIN)
    return str(commits.get(f"{ref}^{{}}", commits[ref]))  # an annotated tag is an object of its own


def is_installed() -> bool:
    return shutil.which("git") is not None


def program(downloader: Downloader) -> Path:
    if found := shutil.which("git"):
        return Path(found)
    if THIS_PLATFORM == "windows":
        raise KilnError(
            "This source is a git repository or has git's ignore rules, and git is not on PATH.",
            "Install it with `winget install --id Git.Git`, and open a new terminal.",
        )
    return conda.provide(conda.slot("toolchains", "git", downloader.cache), "git", downloader) / "bin" / "git"


def connected(url: str, what: str, folder: Path, downloader: Downloader) -> "Repository":
    """An empty repository, whose remote is `url` or its mirror and has answered."""
    remote = Remote.parse(network.mirrored(url))
    if downloader.offline and not _is_local(remote.address):
        raise not_cached(what)
    repository = Repository(program(downloader), folder, remote, network.way_out(url))
    repository.create()
    try:
        repository.ask("HEAD")
    except KilnError as error:
        if not remote.user or remote.password or not re.search(_NO_LOGIN, error.message):
            raise
        # A name with no password was no token, so it says whose password the user's helper is to give.
        repository = replace(repository, remote=replace(remote, ask_helper=True))
        repository.ask("HEAD")
    return repository


@dataclass(frozen=True)
class Remote:
    """An address without its password, which git then gets through the environment alone."""

    address: str  # safe to show, and to give as an argument
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    ask_helper: bool = False  # the user's own credential helper has this user's password

    @classmethod
    def parse(cls, url: str) -> "Remote":
        """No error quotes `url`: what cannot be taken apart cannot be redacted."""
        scheme, is_url, rest = url.partition("://")
        is_web = scheme.lower() in ("http", "https")
        if not is_web:
            with_password = r"[^/@\[]*:(?!\d*/[^@]*$).*@" if is_url else r"[^/\\:@]{2,}:.*@[\w.-]+:"
            if scheme != "file" and re.match(with_password, rest or url, re.DOTALL):
                raise InputError(
                    "A git address holds a password, which only http and https can take.",
                    "Remove it and use an SSH key, or use the repository's https address.",
                )
            return cls(url)
        _, login, place = Address.of(url)
        # A wrong guess would show part of the password, or send it to another host.
        if re.search(rf"@{_HOST}/|^[\w.-]+:\d+/", login) or ("@" in place and ":" in rest.partition("/")[0]):
            raise InputError(
                "A git address can be read in two ways, so it is unclear where its password ends.",
                "In the password, write / as %2F and @ as %40. In the path, write @ as %40.",
            )
        user, _, password = (unquote(part, errors="surrogateescape") for part in login.partition(":"))
        if "?" in place or re.search(r"[\0\r\n]", user + password):
            raise InputError(
                "A git address holds a query, or a line break in its password. git can take neither.",
                "Write it as https://USER:PASSWORD@host/path.",
            )
        return cls(f"{scheme}://{place}", user, password)

    @property
    def server(self) -> str:
        return "/".join(self.address.split("/")[:3])

    def with_login(self, url: str) -> str:
        """`url` with this login, if it is on this server."""
        if not (self.user or self.password) or not url.startswith(f"{self.server}/"):
            return url
        login = ":".join(
            quote(part, safe="", errors="surrogateescape") for part in (self.user, self.password)
        )
        return url.replace("://", f"://{login}@", 1)

    def options(self) -> list[str]:
        """They hold for this server alone, so a redirect to another gets nothing."""
        if self.ask_helper:
            return [f"--config-env=credential.{self.server}.username={_USER}"]
        if not (self.user or self.password):
            return []
        # The empty value drops the user's helpers, which would write the password to their store.
        return ["-c", f"credential.{self.server}.helper=", "-c", f"credential.{self.server}.helper={_HELPER}"]

    def variables(self) -> dict[str, str]:
        if not (self.user or self.password):
            return {}
        return {_USER: self.user or "git", _PASSWORD: self.password}  # git sends no login without a name


@dataclass(frozen=True)
class Repository:
    program: Path
    folder: Path
    remote: Remote = Remote("")
    way_out: str = ""  # if the remote cannot be reached

    def _command(self, store: Path | None = None) -> tuple[list[str | Path], dict[str, str]]:
        env = child_env({**network.child_variables(), "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"})
        env |= {"GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file", **self.remote.variables()}
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        if "GIT_SSL_CAINFO" in env:  # Git for Windows would ignore the file
            settings += ["-c", "http.schannelUseSSLCAInfo=true"]
        return (
            [self.program, *settings, *self.remote.options(), "--git-dir", store or self.folder / "git"],
            {name: value for name, value in env.items() if name not in _DROPPED},
        )

    def run(self, *arguments: str, timeout: float | None = None) -> Completed:
        argv, env = self._command()
        return run([*argv, *arguments], cwd=self.folder, env=env, timeout=timeout)

    def read(self, *arguments: str, store: Path | None = None, cwd: Path | None = None) -> bytes:
        """The output as data, where `run` would redact it and mix warnings in. `store` is another .git."""
        argv, env = self._command(store)
        result = capture([*argv, *arguments], cwd=cwd or self.folder, env=env)
        if result.returncode and not (result.returncode == 1 and "check-ignore" in arguments):  # its "no"
            said = redact(decode_output(result.stderr).strip())
            raise KilnError(
                f"git cannot read {cwd or self.remote.address}: {said}", "Repair or remove its .git."
            )
        return result.stdout

    def output(self, *arguments: str) -> str:
        result = self.run(*arguments)
        if result.returncode:
            raise KilnError(
                f"git {arguments[0]} failed: {result.tail(3)}", "Check the cache's disk, and git."
            )
        return result.raw

    def create(self) -> None:
        self.output("init", "--quiet", "--bare", "--template=")
        (self.folder / "git" / "info").mkdir(exist_ok=True)
        (self.folder / "git" / "info" / "attributes").write_bytes(_ATTRIBUTES.encode())

    def ask(self, *refs: str) -> str:
        patience = None if _is_local(self.remote.address) else GREETING_SECONDS
        return self._checked(self._patiently("ls-remote", "--", self.remote.address, *refs, timeout=patience))

    def fetch(self, commit: str) -> None:
        """git checks each object against its hash, so having the commit proves the content."""
        url, fetch = self.remote.address, ("fetch", "--quiet", "--no-tags")
        if self._patiently(*fetch, "--depth=1", "--", url, commit).returncode:
            # Some servers hand out only what a branch or tag names.
            self._checked(self._patiently(*fetch, "--", url, "+refs/*:refs/*"))
        if self.run("rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}").returncode:
            raise KilnError(f"{redact(url)} does not have {commit}.", _CHECK_THE_PIN)

    def submodules(self, commit: str) -> list[tuple[str, str, str]]:
        """Path, URL and commit of each. The paths are ones that `unpack` has accepted as folders."""
        tree = os.fsdecode(self.read("ls-tree", "-r", commit))
        if not re.search(r"\t\.gitmodules$", tree, re.MULTILINE):
            return []
        commits = re.findall(r"^160000 commit (\w+)\t(.+)$", tree, re.MULTILINE)
        listing = os.fsdecode(self.read("config", "--blob", f"{commit}:.gitmodules", "--list"))
        values = {
            (m[1], m[2]): m[3] for m in re.finditer(r"^submodule\.(.+?)\.(path|url)=(.*)$", listing, re.M)
        }
        urls = {path: values.get((name, "url")) for (name, key), path in values.items() if key == "path"}
        return [(path, url, child) for child, path in commits if (url := urls.get(path))]

    def _patiently(self, *arguments: str, timeout: float | None = None) -> Completed:
        for pause in PAUSES:
            result = self.run(*arguments, timeout=timeout)
            if not (result.returncode and _PASSING.search(result.output)):
                return result
            time.sleep(pause)
        return self.run(*arguments, timeout=timeout)

    def _checked(self, result: Completed) -> str:
        if result.returncode == 0:
            return result.raw
        said = f"no answer within {GREETING_SECONDS:g} s" if result.timed_out else result.tail(4)
        said = re.sub(r" '?\w+://\S+?'?(?=:?(\s|$))", "", said)  # a word in the address is not a cause
        cause = said.removeprefix("fatal: ").removeprefix("unable to access: ")
        message = f"Cannot fetch {redact(self.remote.address)}: {cause}"
        for pattern, fix in _CAUSES.items():
            if re.search(pattern, said):
                raise KilnError(message, fix)
        if result.timed_out or _NO_ANSWER.search(said) or _PASSING.search(said):
            raise Unreachable(message, self.way_out)
        raise KilnError(message, "Check the pin's `git` address.")


def _is_local(url: str) -> bool:
    return url.startswith("file:") or Path(url).is_absolute()


def _child_address(parent: Remote, child: str) -> str:
    if not child.startswith(("./", "../")):
        if _is_local(child) and not _is_local(parent.address):
            raise InputError(
                f"{redact(parent.address)} has a submodule at {child}, a folder on this machine.",
                "Pin a commit whose submodules are on a server, or set `submodules = false`.",
            )
        return child
    address = parent.address.rstrip("/\\")
    for part in child.split("/"):
        if part == "..":
            address = re.sub(r"[/\\]?[^/\\:]*$", "", address, count=1)
        elif part not in ("", "."):
            address += part if address.endswith(":") else f"/{part}"
    return parent.with_login(address)
