"""`keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from exporter.errors import ExporterError


def keygen(file: Annotated[Path, typer.Argument(help="Where to write the private key. It must not exist.")]) -> None:
    """Write a balancer's private key to FILE, and print only its public key.

    Give FILE to the balancer's agents with --private-key, and set the public key as the balancer's publicKey. Ingresses
    are then served with the certificates of their TLS Secrets.

    \b
    Example:
      service-exporter keygen edge.key
    """
    from exporter.sealing import generate_key

    private, public = generate_key()
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise ExporterError(f"{file} already exists, and a key is never overwritten; name a new file") from None
    try:
        with open(descriptor, "w", encoding="ascii") as output:
            output.write(private)
    except OSError:
        file.unlink()
        raise
    print(public)
