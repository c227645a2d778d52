from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest

from exporter.frozen import frozen

BOTH = pytest.mark.parametrize("define", [frozen, dataclass(frozen=True)], ids=["frozen", "dataclass"])


def login_class(define):
    @define
    class Login:
        user: str
        password: str = field(default="", repr=False)
        note: str = field(default="", compare=False)

    return Login


@BOTH
def test_only_compared_fields_make_two_objects_differ(define):
    login = login_class(define)("ann", "secret", "first")
    assert len({login, replace(login, note="second")}) == 1
    assert login != replace(login, password="other")
    assert login != login_class(define)("ann", "secret", "first")


@BOTH
def test_a_hidden_field_is_not_shown(define):
    assert repr(login_class(define)("ann", "secret")) == "login_class.<locals>.Login(user='ann', note='')"


@BOTH
def test_it_cannot_be_changed(define):
    with pytest.raises(FrozenInstanceError):
        login_class(define)("ann").user = "bob"


@BOTH
def test_a_users_own_dataclass_can_extend_it(define):
    @dataclass(frozen=True)
    class Staff(login_class(define)):
        team: str = ""

    assert Staff("ann", team="shop") == Staff("ann", team="shop") != Staff("ann", team="bank")


def test_without_eq_an_object_equals_only_itself():
    login = login_class(frozen(eq=False))("ann")
    assert login in {login} and replace(login) not in {login}
