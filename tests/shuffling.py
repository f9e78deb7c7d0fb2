"""A mock translator that reorders words and emits the syntax characters of HTML and Markdown."""

import random
import re

SYNTAX = r"""* ** _ __ ` `` [ ] ](x) ![ < > <b> </p> <!-- & &amp; &#1; \ | # ~~ $ $$ { } {{ {% "
' ! : ::: !!! == ^^ ++ - + 1. 2) === --- ( ) [^1] {.x} :tada: „ “ ß""".split()
_PIECE = re.compile(r"<(/?)z+\d+(/?)>|\{z+\d+\}|(?:(?!</?z+\d|\{z+\d)\S)+")


def shuffle_line(line, seed=0):
    """Shuffle the words and codes of `line` within each pair of tags, and add syntax."""
    generator = random.Random(f"{seed} {line}")

    def join_shuffled(items):
        items += [generator.choice(SYNTAX) for _ in items if generator.random() < 0.2]
        generator.shuffle(items)
        separators = generator.choices([" ", ""], [9, 1], k=len(items))
        return "".join(map(str.__add__, items, separators, strict=True))

    stack = [[]]
    for match in _PIECE.finditer(line):
        if match[1] == "/":
            content = join_shuffled(stack.pop())
            stack[-1][-1] += content + match[0]
        elif match[1] == "" and not match[2]:
            stack[-1].append(match[0])
            stack.append([])
        else:
            stack[-1].append(match[0])
    return join_shuffled(stack[0]).strip()
