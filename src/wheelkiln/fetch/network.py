"""Where downloads come from and whom they trust: mirrors, the proxy and a company's CA.

All of it is read from the environment and from pip's and uv's own settings, and handed in the same
form to our downloader, to uv and to git.
"""

import configparser
import os
import re
import sys
import tomllib
from pathlib import Path
from urllib.parse import quote, urlsplit

from wheelkiln.system import secrets
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import expanded, read_text

PYPI = "https://pypi.org/simple"
CONDA_FORGE = "https://conda.anaconda.org/conda-forge"
PYTORCH = "https://download.pytorch.org/whl"
DEBIAN = "https://deb.debian.org/debian"
DEBIAN_SNAPSHOT = "https://snapshot.debian.org/archive/debian"

MIRROR_VARIABLES = {
    CONDA_FORGE: "WHEELKILN_CONDA_MIRROR",
    PYTORCH: "WHEELKILN_TORCH_MIRROR",
    DEBIAN: "WHEELKILN_DEBIAN_MIRROR",
    DEBIAN_SNAPSHOT: "WHEELKILN_DEBIAN_SNAPSHOT_MIRROR",
    "https://github.com": "WHEELKILN_GITHUB_MIRROR",
    "https://developer.download.nvidia.com/compute/cuda/redist": "WHEELKILN_NVIDIA_MIRROR",
}
OTHER_MIRRORS = "WHEELKILN_MIRRORS"
UNTRUSTED_FIX = "If your company signs it, set SSL_CERT_FILE to a PEM file with that authority."

_SETTINGS_LIMIT = 1 << 20
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


def mirrors() -> dict[str, str]:
    """Address prefix -> its replacement, both without a final slash."""
    found = {}
    for number, pair in enumerate(_variable(OTHER_MIRRORS).split(), 1):
        original, equals, replacement = pair.partition("=")
        if not equals or "://" not in original:
            raise InputError(
                f"{OTHER_MIRRORS}: entry {number} is not ORIGINAL=MIRROR.",
                fix="Write pairs such as https://example.com/files=https://mirror.example/files, "
                "with spaces between them.",
            )
        found[original.rstrip("/")] = _address(replacement, OTHER_MIRRORS)
    for original, name in MIRROR_VARIABLES.items():
        if value := _variable(name):
            found[original] = _address(value, name)
    return found


def mirrored(url: str) -> str:
    """`url` on its mirror, if it has one. The longest prefix wins."""
    for original, replacement in sorted(mirrors().items(), reverse=True):
        if url == original or url.startswith(original + "/"):
            return replacement + url[len(original) :]
    return url


def package_index() -> str:
    """The index that the user's uv or pip installs from, with its credentials."""
    for name in _INDEX_VARIABLES:
        if value := _variable(name):
            named = re.fullmatch(r"([\w.-]+)=(.+)", value)
            return _uv_index(named[2], named[1], name) if named else _address(value, name)
    for path in filter(Path.is_file, _uv_files()):
        url, name = _index_in_uv_file(path)
        if url:
            return _uv_index(url, name, str(path))
    return _address(_pip_setting("index-url") or mirrored(PYPI), "pip's index-url")


def ca_bundle() -> Path | None:
    """The file of certificates that the user has told any Python tool to trust."""
    name = next(filter(_variable, _CA_VARIABLES), None)
    value = _variable(name) if name else _pip_setting("cert")
    if not value:
        return None
    path = expanded(value).absolute()
    if not path.is_file():
        raise InputError(
            f"{name or 'the cert setting of pip'} names {value}, which is not a file",
            fix="Point it at a PEM file with your company's certificate authority, or unset it.",
        )
    return path


def proxy_variables() -> dict[str, str]:
    """The usual proxy variables in lower case. pip's own `proxy` stands in when there are none."""
    found = {name: _variable(name) or _variable(name.upper()) for name in _PROXY_VARIABLES}
    if not (found["https_proxy"] or found["http_proxy"] or found["all_proxy"]):
        found["https_proxy"] = found["http_proxy"] = _variable("PIP_PROXY") or _pip_setting("proxy")
    for name, value in found.items():
        secrets.learn_setting(name, value, "the proxy's address")
    return {name: value for name, value in found.items() if value}


def child_variables() -> dict[str, str]:
    """The proxy and the CA, spelled so that uv, pip, git and curl all take them."""
    variables = proxy_variables()
    variables |= {name.upper(): value for name, value in variables.items()}
    if bundle := ca_bundle():
        variables |= dict.fromkeys([*_CA_VARIABLES, "GIT_SSL_CAINFO"], str(bundle))
    for name in ("SSL_CERT_DIR", "GIT_SSL_CAINFO", "NETRC"):
        if value := _variable(name):
            variables[name] = value
    return variables


def way_out(url: str) -> str:
    """What to try when `url`, as it was asked for or on its mirror, cannot be reached."""
    replaced = mirrors()
    variable = "UV_DEFAULT_INDEX or PIP_INDEX_URL" if _is_pypi(url) else OTHER_MIRRORS
    for original, name in MIRROR_VARIABLES.items():
        if f"{url}/".startswith((f"{original}/", f"{replaced.get(original, original)}/")):
            variable = name
    return f"Check the network, set HTTPS_PROXY, or name a mirror that answers in {variable}."


def _is_pypi(url: str) -> bool:
    return url.startswith(("https://files.pythonhosted.org/", "/".join(package_index().split("/")[:3])))


def _variable(name: str) -> str:
    # cmd.exe keeps the quotes of `set NAME="value"`, and a space before `&&`.
    return os.environ.get(name, "").strip().strip("\"'")


def _address(value: str, origin: str) -> str:
    """A URL without its final slash. A folder becomes a file: URL."""
    if "://" not in value and expanded(value).is_dir():
        return expanded(value).resolve().as_uri()
    secrets.learn_address(value, origin)
    try:
        parts = urlsplit(value)
        sound = parts.scheme == "file" or bool(parts.scheme and parts.hostname and parts.port != 0)
    except ValueError:
        sound = False
    if not sound or any(character.isspace() for character in value):
        raise InputError(
            f"{origin} holds neither a URL nor a folder",  # not quoted: it may hold a password
            fix="Write it as https://host/path, and percent-encode any / ? # @ in a password.",
        )
    return value.rstrip("/")


def _uv_index(url: str, name: str, origin: str) -> str:
    """uv keeps the credentials of a named index in UV_INDEX_<NAME>_USERNAME and _PASSWORD."""
    address = _address(url, origin)
    stem = "UV_INDEX_" + re.sub(r"\W", "_", name.upper())
    user, password = (os.environ.get(f"{stem}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not (user or password) or urlsplit(address).username:
        return address
    secrets.learn_login(user, password, f"{stem}_PASSWORD")
    return address.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _index_in_uv_file(path: Path) -> tuple[str, str]:
    """The default index's URL and name, or empty text."""
    try:
        settings = tomllib.loads(read_text(path, _SETTINGS_LIMIT))
        for index in settings.get("index", ()):
            if index.get("default"):
                return str(index["url"]), str(index.get("name", ""))
        return str(settings.get("pip", {}).get("index-url") or settings.get("index-url", "")), ""
    except (tomllib.TOMLDecodeError, RecursionError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a sound uv configuration: {error}.", "Correct it.") from None


def _uv_files() -> list[Path]:
    """uv's files, strongest first."""
    if _variable("UV_NO_CONFIG").lower() in ("1", "true"):
        return []
    if chosen := _variable("UV_CONFIG_FILE"):
        return [Path(chosen)]
    folders = [Path.cwd(), *Path.cwd().parents, *(folder / "uv" for folder in _settings_folders())]
    return [folder / "uv.toml" for folder in folders]


def _pip_setting(key: str) -> str:
    for path in filter(Path.is_file, _pip_files()):
        parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes="#;")
        try:
            parser.read_string(read_text(path, _SETTINGS_LIMIT))
        except configparser.Error:
            raise InputError(
                f"{path} is not a sound pip configuration",  # the parser would quote a password
                fix="Put its settings under a [global] line; `pip config list` checks the file.",
            ) from None
        for section in ("install", "global"):
            for spelling in (key, key.replace("-", "_")):
                if value := parser.get(section, spelling, fallback=""):
                    return value.strip("\"'")
    return ""


def _pip_files() -> list[Path]:
    """pip's files, strongest first."""
    chosen = _variable("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    name, legacy = ("pip.ini", "pip") if os.name == "nt" else ("pip.conf", ".pip")
    user, *system = (folder / "pip" for folder in _settings_folders())
    folders = [Path(sys.prefix), user, Path.home() / legacy, *system, Path("/etc")]
    return [*([Path(chosen)] if chosen else []), *(folder / name for folder in folders)]


def _settings_folders() -> list[Path]:
    """The user's, then the system's."""
    if os.name == "nt":
        roaming = _variable("APPDATA") or Path.home() / "AppData" / "Roaming"
        return [Path(roaming), Path(_variable("PROGRAMDATA") or "C:/ProgramData")]
    system = (_variable("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    user = _variable("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [Path(user), *map(Path, system), Path("/etc")]
