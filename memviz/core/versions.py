"""The releases of PyTorch that memviz's rules were held against, and the cards of MXNet's last."""

import re

CHECKED = ((2, 11), (2, 14))

# The first release with each change that a graph's figures hang on.
OLD_SEGMENTS_FIRST = (2, 13)
"""The caching allocator breaks ties by a segment's age, and no longer by its address."""
ONE_CUBLAS_WORKSPACE = (2, 14)
"""cuBLASLt has none of its own."""


def release_of(version: str) -> tuple[int, ...]:
    """Major and minor. Empty for the unknown version of an earlier file."""
    return tuple(int(each) for each in re.findall(r"\d{1,9}", version)[:2])


def unchecked(version: str) -> str:
    checked = " and ".join(f"{major}.{minor}" for major, minor in CHECKED)
    return (
        f"memviz's rules for CUDA are checked against PyTorch {checked}, and this is {version}. "
        "`measure` with gpu= rehearses this release's own code, and shows whether they hold."
    )


def why_mxnet_cannot_use(card: str, capability: tuple[int, int]) -> str:
    """mxnet-cu112 has machine code and no PTX. Code runs on later cards of its own major."""
    if 5 <= capability[0] <= 8:
        return ""
    age = "new" if capability[0] > 8 else "old"
    return (
        f"The {card} (sm_{capability[0]}{capability[1]}) is too {age} for MXNet, whose CUDA build "
        "runs on sm_50 to sm_89."
    )
