"""The page at /. It is one document, and its policy lets it load nothing else."""

import base64
import hashlib
import re
from collections import defaultdict
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from vllm_serve.service import Service

_LINK = re.compile(r'<(?:script src|link rel="stylesheet" href)="([\w.]+)">(?:</script>)?')
_POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # So that no text can be parsed as markup.
)


def routes(service: Service) -> APIRouter:
    router, (html, policy) = APIRouter(), _document()

    @router.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
        return HTMLResponse(html, headers=headers)

    service.public_paths.add("/")
    return router


def _document() -> tuple[str, str]:
    """The HTML with its scripts and styles inside, and a policy that allows only those."""
    folder, hashes = files(__name__), defaultdict[str, list[str]](list)

    def inline(link: re.Match[str]) -> str:
        text = (folder / link[1]).read_text("utf-8")
        tag = "script" if link[1].endswith(".js") else "style"
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        hashes[tag].append(f"'sha256-{digest}'")
        return f"<{tag}>{text}</{tag}>"

    html = _LINK.sub(inline, (folder / "index.html").read_text("utf-8"))
    return html, _POLICY.format(**{tag: " ".join(each) for tag, each in hashes.items()})
