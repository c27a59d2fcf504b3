"""Settings obey one declaration, whether they come from a flag, a variable or code."""

import pytest
from click.testing import CliRunner

from draftwire.address import Address
from draftwire_cli.main import main
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig, VerifierConfig


@pytest.mark.parametrize(
    ("command", "config_class"), [("verifier", VerifierConfig), ("draft", DraftConfig)]
)
def test_a_command_with_no_flags_gives_the_config_that_code_gets(command, config_class):
    required = {"target_model": "m"} if config_class is VerifierConfig else {}
    arguments = ["--target-model=m"] if required else []
    values = main.commands[command].make_context(command, arguments).params
    del values["log_level"], values["log_format"]
    assert values.keys() == config_class.settings().keys()
    assert config_class(**values) == config_class(**required)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"max_branches": 9}, "--max-branches: 9 is not in the range"),
        ({"stall_timeout": 0}, "--stall-timeout: must be at least 0.2 seconds"),
        ({"listen": "50051"}, "--listen: '50051' is not HOST:PORT"),
        ({"tool_format": "xml"}, "--tool-format: 'xml' is not one of"),
        ({"draft_device": "auto"}, "--draft-device needs --draft-model"),
    ],
)
def test_a_config_built_in_code_is_checked(settings, complaint):
    with pytest.raises(StartupError, match=complaint):
        DraftConfig(**settings)


def test_a_required_setting_is_required_in_code():
    with pytest.raises(StartupError, match="--target-model is required"):
        VerifierConfig()


def test_a_value_that_equals_the_default_still_counts_as_given():
    command = ["verifier", "--target-model=m", "--cache-size=1GiB"]
    by_flag = CliRunner().invoke(main, [*command, "--memory-fraction=0.9"])
    by_variable = CliRunner().invoke(main, command, env={"DRAFTWIRE_MEMORY_FRACTION": "0.9"})
    assert "not both" in by_flag.output
    assert "not both" in by_variable.output


def test_an_unset_setting_is_none_and_has_its_default_on_request():
    config = DraftConfig(draft_model="m", draft_device="cpu", max_streams=None)
    assert config.draft_cache_size is None
    assert config.or_default("draft_cache_size") == 1 << 30
    assert config.or_default("draft_device") == "cpu"
    assert config.max_streams == 1024


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("host.test:80", "host.test", 80), ("[::1]:0", "::1", 0), (":65535", "", 65535)],
)
def test_an_address_is_split_and_joined(text, host, port):
    assert Address.parse(text) == Address(host, port)
    assert str(Address(host, port)) == text


@pytest.mark.parametrize("text", ["80", "host.test", "a:65536", "a:-1", "a:1,b:2", "unix:/run/a"])
def test_other_text_is_not_an_address(text):
    assert Address.try_parse(text) is None
