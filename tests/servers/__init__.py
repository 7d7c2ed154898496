"""Storage servers on loopback, and a proxy that spoils their answers, for tests and benchmarks.

with s3_server("minio") as store, Proxy(store, latency=0.03) as proxy:
    loader = wdsgen.Loader(f"{proxy.url}/set", ..., storage_options=proxy.options)
"""

import os

from tests.servers.files import http_server
from tests.servers.hub import Hub
from tests.servers.proxy import Drop, Lose, Proxy, Refuse, Stall
from tests.servers.stores import Store, gcs_server, s3_server

__all__ = [
    "Drop",
    "Hub",
    "Lose",
    "Proxy",
    "Refuse",
    "Stall",
    "Store",
    "gcs_server",
    "http_server",
    "s3_server",
]

# Clients must reach these servers alone. gcsfs probes the metadata service even when it has a token.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
)
