"""Takes up renewed TLS certificates, for `--enable-ssl-refresh`."""

import asyncio
import logging
import os
import ssl
from contextlib import suppress

from vllm.api import VLLMValidationError
from vllm_serve.options import ServerOptions
from vllm_serve.preflight import check_tls, load_certificates

logger = logging.getLogger("vllm.serve")

_SECONDS = 1


async def refresh_certificates(context: ssl.SSLContext, options: ServerOptions) -> None:
    """For new connections. Files that don't fit together yet leave the old ones in use."""
    paths = list(filter(None, [options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs]))
    seen = _versions(paths)
    while True:
        await asyncio.sleep(_SECONDS)
        if (now := _versions(paths)) == seen:
            continue
        seen = now
        try:
            check_tls(options)  # On a context of its own, since a failure leaves one half-changed.
            load_certificates(context, options)
        except VLLMValidationError as error:
            logger.warning("Keeping the TLS certificate in use. %s", error)
        else:
            logger.info("Reloaded the TLS certificate.")


def _versions(paths: list[str]) -> list[tuple[int, int, int]]:
    """Through links, which Kubernetes replaces to renew a secret."""
    with suppress(OSError):
        return [(x.st_ino, x.st_mtime_ns, x.st_size) for x in map(os.stat, paths)]
    return []
