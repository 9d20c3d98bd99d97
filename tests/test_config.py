import dataclasses

import numpy as np
import pytest

import qat


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 1}, "weight_bits is 1; use an integer from 2 to 8"),
        ({"activation_bits": 9}, "activation_bits is 9"),
        ({"weight_bits": 4.0}, "weight_bits is 4.0"),
        ({"weight_bits": None}, "weight_bits is None"),
        ({"delay": -1}, "delay is -1; use an integer of 0 or more"),
        ({"delay": True}, "delay is True"),
        ({"freeze_bn_delay": "5"}, "freeze_bn_delay is '5'"),
        ({"per_channel": "no"}, "per_channel is 'no'"),
        ({"backend": "gpu"}, "backend is 'gpu'; use one of"),
        ({"gradient_dtype": "float16"}, "gradient_dtype"),
        ({"rules": qat.Rule("a")}, "use a list of qat.Rule"),
        ({"rules": ["conv"]}, "use a list of qat.Rule"),
        ({"bits": 8}, "no option 'bits'; the options are weight_bits"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(qat.QatError, match=message):
        qat.Config().with_options(**options)


def test_a_bad_rule_is_named():
    with pytest.raises(qat.QatError, match="not a regular expression"):
        qat.Rule("conv(")
    with pytest.raises(qat.QatError, match="weight_bits is 12"):
        qat.Rule("conv", weight_bits=12)


def test_the_first_matching_rule_wins_whole():
    rules = [qat.Rule("^a", weight_bits=4), qat.Rule("b", skip=True, activation_bits=3)]
    config = qat.Config(weight_bits=6, per_channel=False, rules=rules)
    assert dataclasses.astuple(config.for_layer("ab")) == (False, 4, 8, False)
    assert dataclasses.astuple(config.for_layer("cb")) == (True, 6, 3, False)
    assert dataclasses.astuple(config.for_layer("c")) == (False, 6, 8, False)


def test_a_config_is_frozen_and_survives_a_dictionary():
    config = qat.Config(delay=np.int64(3), rules=[qat.Rule("a", per_channel=False)])
    assert qat.Config.from_dict(config.to_dict()) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.delay = 1
