"""The costliest JSON bodies that we could think of. Each is refused."""

IDS = 32768  # the default max_prompt_length


def filled(size, start, entry, end):
    return start + entry * ((size - len(start) - len(end)) // len(entry)) + end


def prompts(size, entry, last=b"null"):
    return filled(size, b'{"prompts":[', entry + b",", last + b"]}")


def ids(entry, count=IDS):
    return b"[" + b",".join([entry] * count) + b"]"


def many_keys(size):
    return b"{" + b",".join(b'"%07x":0' % i for i in range(size // 12 - 1)) + b"}"


BODIES = {
    "empty lists": lambda size: prompts(size, b"[]"),
    "empty objects": lambda size: prompts(size, b"{}"),
    "lists of lists": lambda size: prompts(size, ids(b"[]", 4096)),
    "short prompts": lambda size: prompts(size, b'"ab"'),
    "many keys": many_keys,
    "one long key": lambda size: filled(size, '{"😀'.encode(), b"k", b'":0}'),
    "deep nesting": lambda size: filled(size, b'{"prompts":', b"[", b""),
    "one huge number": lambda size: filled(size, b'{"prompts":"a","height":', b"9", b"}"),
    "many huge numbers": lambda size: filled(size, b'{"prompts":"a","seeds":[', b"9" * 3999 + b",", b"0]}"),
    "one wide string": lambda size: filled(size, '{"prompts":"😀'.encode(), b"a", b'"}'),
    "many wide strings": lambda size: prompts(size, '"😀'.encode() + b"a" * (IDS - 1) + b'"'),
    "one list of ids": lambda size: prompts(size, b"1", b"1"),
    "lists of small ids": lambda size: prompts(size, ids(b"1")),
    "lists of larger ids": lambda size: prompts(size, ids(b"300")),
    "lists of wrong ids": lambda size: prompts(size, ids(b"-9")),
    "lists of floats": lambda size: prompts(size, ids(b"1.5")),
    "wrong windows": lambda size: filled(size, b'{"prompts":"a","window":[', ids(b"1") + b",", b"[1]]}"),
    "spaces": lambda size: filled(size, b'{"prompts":[', b" ", b"]}"),
}

# Valid up to the adapter, which doesn't exist, so they are refused only once every sample has been planned.
_ABSENT = b'{"lora":"absent","steps":2,'
PLANNED = {
    "a long prompt × 4096": _ABSENT + b'"n":4096,"prompts":' + ids(b"300") + b"}",
    "one negative × 4096": _ABSENT + b'"prompts":' + ids(b'"a"', 4096) + b',"negative_prompt":' + ids(b"300") + b"}",
}
