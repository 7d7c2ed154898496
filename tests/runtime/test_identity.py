"""A callable's identity follows all that decides its values, and nothing else."""

import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest

from wdsgen.runtime.identity import callable_identity

HEADER = "import functools, logging, threading, types, numpy, torch\n"
SETTINGS = {
    "code": "def f(x): return x * N",
    "lambda": "f, other = lambda x: x * N, lambda x: x",
    "global": "scale = N\ndef f(x): return x * scale",
    "global in a comprehension": "scale = N\ndef f(x): return [x * scale for _ in 'a']",
    "list": "scales = [N]\ndef f(x): return x * scales[0]",
    "dict": "config = {'s': N}\ndef f(x):\n batch = {}\n batch['s'] = 1\n return x * config['s']",
    "set": "words = {'a', 'b', 'N'}\ndef f(x): return x in words",
    "array": "w = numpy.full(2, N)\ndef f(x): return x * w",
    "namespace": "args = types.SimpleNamespace(s=N)\ndef f(x): return x * args.s",
    "closure": "def make(s): return lambda x: x * s\nf = make(N)",
    "default": "s = N\ndef f(x, s=s): return x * s",
    "keyword default": "def f(x, *, s=N): return x * s",
    "helper of a helper": "def h(x): return x * N\ndef g(x): return h(x)\ndef f(x): return g(x)",
    "recursive helper": "def g(x): return g(x - 1) if x else N\ndef f(x): return g(x)",
    "cached helper": "@functools.cache\ndef g(x): return x * N\ndef f(x): return g(x)",
    "helper in a module": "m = types.ModuleType('m')\nm.s = N\ndef f(x): return x * m.s",
    "decorated": "@torch.no_grad()\ndef f(x): return x * N",
    "partial": "f = functools.partial(pow, exp=N)",
    "name of a partial's keyword": "def g(x, a2=1, a3=1): return a2 - a3\nf = functools.partial(g, aN=5)",
    "bound method": "class A:\n def run(self, x): return x * self.s\na = A()\na.s = N\nf = a.run",
    "other method": "class A:\n def g(self): return N\n def __call__(self, x): return self.g()\nf = A()",
    "class attribute": "class A:\n s = N\n def __call__(self, x): return self.s\nf = A()",
    "slots": "class A:\n __slots__ = ('s',)\n def __call__(self, x): return self.s\nf = A()\nf.s = N",
    "setter": """
        class A:
            def set(self, s): self._s = s
            def __call__(self, x): return x * self._s
        f = A()
        f.set(N)""",
    "forward": "class A(torch.nn.Module):\n def forward(self, x): return x * N\nf = A()",
    "setting of a part": "m = torch.nn.Sequential(torch.nn.LeakyReLU(N))\ndef f(x): return m(torch.ones(1))",
    "unsaved buffer": """
        class A(torch.nn.Module):
            def forward(self, x): return x * self.s
        f = A()
        f.register_buffer('s', torch.tensor(N), persistent=False)""",
    "weights that are moved": """
        w = torch.tensor(N)
        def f(x):
            global w
            w = w.to('cpu')
            return x * w""",
    "setting beside a counter": "c = {'n': 0, 's': N}\ndef f(x):\n c['n'] += 1\n return x * c['s']",
}
STATE = {
    "log": "log = []\ndef f(x): log.append(x)",
    "log of a helper": "log = []\ndef g(x): log.append(x)\ndef f(x): return len(log), g(x)",
    "log in a default": "def f(x, log=[]): log.append(x)",
    "log in a partial": "def g(log, x): log.append(x)\nf = functools.partial(g, [])",
    "global counter": "n = 0\ndef f(x):\n global n\n n += 1",
    "counter in a list": "n = [0]\ndef f(x): n[0] += 1",
    "counter on the function": "def f(x): f.n += 1\nf.n = 0",
    "nonlocal": "def make():\n n = 0\n def f(x):\n  nonlocal n\n  n += 1\n return f\nf = make()",
    "cache": "cache = {}\ndef f(x): cache[x + 1] = x",
    "lazy model": "m = None\ndef f(x):\n global m\n m = m or torch.nn.Linear(1, 1)",
    "logger and lock": "a, b = logging.getLogger('a'), threading.Lock()\ndef f(x):\n with b: a.debug(x)",
    "attributes": """
        class A(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.n, self.seen = 0, []
            def note(self, x):
                self.seen.append(x)
                self.last = x
            def forward(self, x):
                self.n += 1
                self.eval().train(False)
                self.note(x)
        f = A()""",
}


def with_number(text, number):
    return re.sub(r"N(?![a-z])", str(number), text)


def defined(path, text):
    path.write_text(HEADER + dedent(text))
    module = {"__name__": path.stem}
    exec(compile(path.read_text(), str(path), "exec"), module)
    return module["f"]


@pytest.mark.parametrize("name", SETTINGS)
def test_another_setting_is_another_callable_and_another_file_is_not(name, tmp_path):
    first = defined(tmp_path / "a.py", with_number(SETTINGS[name], 2))
    copy = defined(tmp_path / "b.py", with_number(SETTINGS[name], 2))
    other = defined(tmp_path / "c.py", with_number(SETTINGS[name], 3))
    assert callable_identity(first) == callable_identity(copy) != callable_identity(other)


@pytest.mark.parametrize("name", [*STATE, *SETTINGS])
def test_running_a_callable_leaves_it_the_same(name, tmp_path):
    function = defined(tmp_path / "a.py", STATE.get(name) or with_number(SETTINGS[name], 2))
    before = callable_identity(function)
    function(1)
    assert callable_identity(function) == before


def test_names_comments_and_layout_do_not_count(tmp_path):
    plain = defined(tmp_path / "a.py", "def f(x): return x * 2")
    edited = defined(tmp_path / "b.py", "\ndef g(x):\n 'Doubles.'\n return (x*2)  # twice\nf = g")
    assert callable_identity(plain) == callable_identity(edited)


def test_the_code_that_runs_counts_and_not_its_edited_file(tmp_path):
    old = defined(tmp_path / "a.py", "def f(x): return x * 71")
    new = defined(tmp_path / "a.py", "def f(x): return x * 72")
    assert callable_identity(old) != callable_identity(new)


def test_every_process_finds_the_same_identities(tmp_path):
    paths = [tmp_path / f"case{number}.py" for number in range(len(SETTINGS) + len(STATE))]
    texts = [*(with_number(text, 2) for text in SETTINGS.values()), *STATE.values()]
    here = [callable_identity(defined(path, text)) for path, text in zip(paths, texts, strict=True)]
    script = """
        import sys
        from wdsgen.runtime.identity import callable_identity
        for path in sys.argv[1:]:
            module = {"__name__": "__main__"}
            exec(compile(open(path).read(), path, "exec"), module)
            print(callable_identity(module["f"]))"""
    command = [sys.executable, "-c", dedent(script), *paths]
    there = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert there.split() == here
