import re
import subprocess
import sys

import pytest

from airflow_provider_llm._cli.main import build_parser, main

COMMANDS = re.findall(r"^    (\w+)  ", build_parser().format_help(), re.MULTILINE)


def help_of(command, capsys):
    with pytest.raises(SystemExit) as ending:
        main([command, "--help"])
    assert ending.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_its_help(command, capsys):
    assert help_of(command, capsys).startswith(f"usage: airflow-llm {command}")


def test_a_percent_sign_in_an_arguments_sentence_is_printed(capsys):
    assert "95% confidence" in " ".join(help_of("run", capsys).split())


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from airflow_provider_llm._cli.main import build_parser; build_parser(); "
        "print({'airflow', 'pyarrow', 'httpx', 'fsspec', 'rich', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
