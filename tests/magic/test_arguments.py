"""Reading the magic's leading options."""

import pytest
from IPython.core.error import UsageError

from tfinspect.magic.arguments import Arguments, parse


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", {}),
        ("--no-stop", {"stop": False}),
        ("--ignore a", {"ignore": ["a"]}),
        ("  --ignore=a,b   --ignore c", {"ignore": ["a", "b", "c"]}),
        ("--ignore a, b ,c", {"ignore": ["a", "b", "c"]}),
        ("--ignore a, --no-stop", {"ignore": ["a"], "stop": False}),
        ("""--ignore "my layer",'net/b_*'""", {"ignore": ["my layer", "net/b_*"]}),
        ("--ignore 'a, b'", {"ignore": ["a", "b"]}),
        ("--steps 3, 10 --steps=0", {"steps": [3, 10, 0]}),
        ("--memory 0", {"memory": 0}),
        ("--memory 1_000", {"memory": 1000}),
        ("--memory 1e6", {"memory": 10**6}),
        ("--memory 512MiB", {"memory": 512 << 20}),
        ("--memory 1.5 gib", {"memory": 3 << 29}),
        ("--memory '2 MB'", {"memory": 2 * 10**6}),
        ("--memory 2G", {"memory": 2 << 30}),
        ("--save-to '~/my runs/a,b.tfinspect'", {"save_to": "~/my runs/a,b.tfinspect"}),
        (r"--save-to C:\runs\nan.tfinspect", {"save_to": r"C:\runs\nan.tfinspect"}),
    ],
)
@pytest.mark.parametrize("code", ["", "m.fit(x)"])
def test_options(line, options, code):
    assert parse(f"{line} {code}") == Arguments(options, code=code)


@pytest.mark.parametrize(
    "code", ["-1", "f('{epoch}.keras',  \"it's\")", "f(x) --on", "b = '--ignore x'  # note", "$x"]
)
def test_the_code_is_untouched(code):
    assert parse(code).code == code
    assert parse(f"--ignore a {code}").code == code


def test_switches_the_end_of_options_and_a_comment():
    assert parse("--on --no-stop") == Arguments({"stop": False}, on=True)
    assert parse("--off  # done") == Arguments(off=True)
    assert parse("-- --x").code == "--x"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ignroe a", r"Unknown option --ignroe\. Did you mean --ignore\?"),
        ("--save_to a", "Did you mean --save-to"),
        ("--help", "The options are --ignore, --steps"),
        ("--ignore", "--ignore needs a value"),
        ("--ignore --no-stop", "--ignore cannot read '--no-stop'"),
        ("--ignore 'a", "--ignore cannot read"),
        ("--ignore ''", "--ignore cannot read"),
        ("--steps -1", "--steps cannot read '-1'"),
        ("--steps 1.5", "--steps 10,200"),
        ("--memory lots", "--memory 512MiB"),
        ("--memory 5XB", "--memory cannot read '5XB'"),
        ("--memory 1e999", "--memory cannot read"),
        ("--no-stop=1", "--no-stop takes no value"),
    ],
)
def test_a_bad_option_is_named(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line)
