"""This checkout against an installed release, through the public API, interleaved.

    python benchmarks/release.py OLD_PYTHON BUNDLE --prompts FILE [--users 4 --shorter-than 500]

OLD_PYTHON is the interpreter of an environment that has the release. Each side runs in a process of
its own, and only one works at a time.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import draftline

PROMPTS_IN_A_TURN = 4
"""For each of several users. One user's turn is one prompt."""


def answer_turns(bundle: str, users: int) -> None:
    """Reads a list of prompts from each line, and prints what they took."""
    with draftline.load(bundle) as pipeline, ThreadPoolExecutor(users) as clients:

        def ask(text: str) -> dict:
            began, first_token = perf_counter(), 0.0
            stream = pipeline.stream([{"role": "user", "content": text}])
            for _ in stream:
                first_token = first_token or perf_counter() - began
            result = stream.result
            return result.stats.to_dict() | {"wait": first_token, "ids": result.token_ids}

        for line in sys.stdin:
            began = perf_counter()
            answers = list(clients.map(ask, json.loads(line)))
            print(json.dumps({"seconds": perf_counter() - began, "answers": answers}), flush=True)


def take_turn(side: subprocess.Popen, prompts: list[str]) -> dict:
    print(json.dumps(prompts), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def figures(turns: list[dict], users: int) -> dict[str, float]:
    answers = [answer for turn in turns for answer in turn["answers"]]

    def total(name: str) -> float:
        return sum(answer[name] for answer in answers)

    prefilled = total("prompt_tokens") - total("cached_tokens") - len(answers)
    alone = {
        "decode tokens/s": total("new_tokens") / total("decode_seconds"),
        "prefill tokens/s": prefilled / total("prefill_seconds"),
    }
    return (alone if users == 1 else {}) | {
        "new tokens/s of wall time": total("new_tokens") / sum(turn["seconds"] for turn in turns),
        "tokens per round": total("new_tokens") / total("rounds"),
        "longest wait, seconds": max(answer["wait"] for answer in answers),
    }


def main() -> None:
    from draftline.inputs.prompt_files import read_prompts  # a release keeps it elsewhere

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_python")
    parser.add_argument("bundle", help="one that the release opens")
    parser.add_argument("--new-bundle", help="for this checkout; default: the same")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--shorter-than", type=int, default=sys.maxsize, metavar="CHARACTERS")
    parser.add_argument("--users", type=int, default=1)
    arguments = parser.parse_args()
    texts = [
        e.text for e in read_prompts(arguments.prompts) if len(e.text) < arguments.shorter_than
    ]
    texts, users = texts[arguments.skip :][: arguments.limit], arguments.users
    size = 1 if users == 1 else PROMPTS_IN_A_TURN * users
    programs = {
        "release": (arguments.old_python, arguments.bundle),
        "checkout": (sys.executable, arguments.new_bundle or arguments.bundle),
    }
    turns = {name: [] for name in programs}
    with ExitStack() as stack:
        sides = {}
        for name, (python, bundle) in programs.items():
            command, pipe = [python, __file__, "--side", bundle, str(users)], subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            sides[name] = stack.enter_context(process)
            take_turn(process, [f"Count from {n} to twenty, in words." for n in range(users)])
        for number, start in enumerate(range(0, len(texts), size)):
            for name in sorted(sides, reverse=bool(number % 2)):
                turns[name].append(take_turn(sides[name], texts[start : start + size]))

    old, new = (figures(each, users) for each in turns.values())
    print(f"{len(texts)} prompts, {users} at once".ljust(28), "release  checkout")
    for name in old:
        print(f"{name:28}{old[name]:8.2f}{new[name]:10.2f}{new[name] / old[name]:8.2f}x")
    ids = [[a["ids"] for turn in each for a in turn["answers"]] for each in turns.values()]
    print(f"the same ids in {sum(a == b for a, b in zip(*ids, strict=True))} answers")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        answer_turns(sys.argv[2], int(sys.argv[3]))
    else:
        main()
