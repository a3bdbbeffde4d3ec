"""The commit that a branch, a tag or the start of a hash names at this moment."""

import re

from wheelkiln.fetch import git
from wheelkiln.fetch.download import Downloader
from wheelkiln.system.errors import InputError
from wheelkiln.system.secrets import redact


def commit_of(url: str, ref: str, downloader: Downloader) -> str:
    if re.fullmatch("[0-9a-f]{40}", ref.lower()):
        return ref.lower()
    shown = redact(git.Remote.parse(url).address)
    # In git's own order. An annotated tag is an object of its own, and ^{} is its commit.
    names = [f"{ref}^{{}}", ref, f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}"]
    with downloader.cache.scratch() as folder:
        repository = git.connected(url, f"{shown} at {ref}", folder, downloader)
        listed = re.findall(r"^(\w{40,})\t(\S+)$", repository.ask(*names), re.MULTILINE)
        commits: dict[str, str] = {name: commit for commit, name in listed}
        if found := next((commits[name] for name in names if name in commits), None):
            return found
        if re.fullmatch("[0-9a-f]{4,39}", ref.lower()):  # no server expands one
            repository.run("fetch", "--quiet", "--", repository.remote.address, "+refs/*:refs/*")
            expanded = repository.run("rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")
            if expanded.returncode == 0:
                return expanded.raw.strip()
    raise InputError(f"{shown} has no branch, tag or commit {ref}.", "Check what follows the @.")
