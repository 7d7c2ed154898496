"""Making fsspec file systems, and routing each storage option to the right one."""

from collections.abc import Mapping
from typing import Any

from wdsgen.storage import urls

_ALIASES = {"s3a": "s3", "gcs": "gs", "https": "http"}
_OF_BUCKETS = {
    *("anon", "key", "secret", "token", "profile", "project", "endpoint_url", "use_ssl", "requester_pays"),
    *("config_kwargs", "s3_additional_kwargs"),
}
_OF_SERVERS = {*_OF_BUCKETS, "client_kwargs", "headers"}
_NOT_FOR = {"http": _OF_BUCKETS, "s3": {"headers"}, "gs": {"headers"}}


def kind_of(scheme: str) -> str:
    return _ALIASES.get(scheme, scheme)


def route(url: str, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The options of each scheme in a URL.

    A group such as {"s3": {...}} is for that scheme alone. Of the rest, logins and endpoints go to the last
    link of a chain, which holds the data, and all else to the first, as in fsspec.
    """
    from fsspec import available_protocols

    schemes = urls.schemes(url)
    known = available_protocols()
    groups = {name: group for name, group in options.items() if name in known and isinstance(group, Mapping)}
    routed: dict[str, dict[str, Any]] = {scheme: {} for scheme in schemes}
    for name, value in options.items():
        scheme = schemes[-1 if name in _OF_SERVERS else 0]
        # One set of options serves both ends of a conversion from the web to a bucket.
        if name not in groups and name not in _NOT_FOR.get(kind_of(scheme), ()):
            routed[scheme][name] = value
    for name, group in groups.items():
        for scheme in schemes:
            if kind_of(scheme) == kind_of(name):
                routed[scheme].update(group)
    return routed


def connect(url: str, routed: Mapping[str, Mapping[str, Any]], timeout: float) -> Any:
    """A new fsspec file system. It tries each request once, since the retries are ours."""
    from fsspec.core import url_to_fs

    settings = {scheme: _settings(kind_of(scheme), options, timeout) for scheme, options in routed.items()}
    first = next(iter(settings))
    if kind_of(first) == "gs":
        # What gcsfs registers for gs:// is experimental, and asks Google over gRPC whatever the endpoint.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**settings[first])
    fs = url_to_fs(url, **settings)[0]
    if kind_of(first) == "s3":
        fs.retries = 1  # s3fs counts the first try too
    return fs


def _settings(kind: str, given: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    # A shared instance may be the user's, with listings that another rank or worker has since changed.
    options = {**given, "skip_instance_cache": True}
    if kind in ("s3", "gs"):
        options["use_listings_cache"] = False
    if kind == "s3":
        options["config_kwargs"] = {
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},
            **options.get("config_kwargs", {}),
        }
    if kind in ("gs", "http"):
        from aiohttp import ClientTimeout

        silence = ClientTimeout(sock_connect=timeout, sock_read=timeout)
        if kind == "http":
            options["client_kwargs"] = {"timeout": silence, **options.get("client_kwargs", {})}
        elif "timeout" not in options.get("session_kwargs", {}):
            options.setdefault("requests_timeout", silence)
    return options


def allows_plain_get(routed: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether our own HTTP reader can honour all the options. If not, the library reads for us."""
    (scheme, options), *chained = routed.items()
    kind = kind_of(scheme)
    if chained:
        return False
    if kind == "s3":
        return not (
            "verify" in options.get("client_kwargs", {})
            or {"proxies", "client_cert"} & set(options.get("config_kwargs", {}))
        )
    if kind == "gs":
        return not (options.get("session_kwargs") or options.get("requester_pays"))
    return kind == "hf" or (kind == "http" and set(options) <= {"headers"})
