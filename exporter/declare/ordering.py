"""Orders one resource after a key without recording a dependency, which would stop a targeted delete of the key."""

from typing import TypeVar

import pulumi

T = TypeVar("T")


def once_published(key: pulumi.Resource | None, value: T) -> pulumi.Input[T]:
    async def wait() -> T:
        if key is not None:
            await key.urn.future()
        return value

    return pulumi.Output.from_input(wait())
