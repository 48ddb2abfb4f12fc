import pytest
from support.fake_hub import Repo

from ckptflow.errors import InputError, ResourceError
from ckptflow.hub import check_repo_name
from ckptflow.stages.upload import check_access


@pytest.mark.parametrize(
    "name", ["me/model", "Me_2/llama-1.1b-q8_0", "a/" + "b" * 96, "a/" + "b" * 97, "a/b/c", "a/b c", "a/é", "a/b--c",
             "a/b..c", "a/-b", "a/b.", "a/b.git", "a/{size}", "/b", "a/b\n"]
)  # fmt: skip
def test_repo_names_are_judged_as_the_client_judges_them(name):
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        with pytest.raises(InputError, match="not a Hub repo name"):
            check_repo_name(name)
    else:
        check_repo_name(name)


def test_a_repo_name_needs_its_namespace():
    with pytest.raises(InputError, match="NAMESPACE/NAME"):
        check_access(["model"])


def test_access_is_checked_without_creating_anything(hub):
    hub.account["orgs"] = [{"name": "Lab", "roleInOrg": "write"}]
    hub.repos["friend/shared"] = Repo()
    hub.fail_next("whoami", 429)
    check_access(["tester/new", "lab/new", "friend/shared"])
    assert list(hub.repos) == ["friend/shared"]
    assert hub.requests.count(("whoami", 200)) == 1


def test_nothing_to_upload_needs_no_token(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    check_access([])
    assert hub.requests == []


@pytest.mark.parametrize(("token", "message"), [("", "there is none"), ("invalid", "does not accept the token")])
def test_missing_or_invalid_token(hub, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ResourceError, match=message):
        check_access(["tester/new"])


def test_read_only_token(hub):
    hub.account["auth"]["accessToken"]["role"] = "read"
    with pytest.raises(ResourceError, match="read-only"):
        check_access(["tester/new"])


@pytest.mark.parametrize("repo", ["stranger/new", "lab/new", "tester/locked"])
def test_places_that_the_token_cannot_write(hub, repo):
    hub.account["orgs"] = [{"name": "lab", "roleInOrg": "read"}]
    hub.repos["tester/locked"] = Repo()
    hub.repos["tester/locked"].writable = False
    with pytest.raises(ResourceError, match=f"cannot write to {repo}"):
        check_access(["tester/fine", repo])


def test_fine_grained_token_is_held_to_its_scopes(hub):
    scoped = [
        {"entity": {"type": "user", "name": "tester"}, "permissions": ["repo.content.read"]},
        {"entity": {"type": "org", "name": "lab"}, "permissions": ["repo.write"]},
    ]
    hub.account["auth"]["accessToken"] = {"role": "fineGrained", "fineGrained": {"scoped": scoped}}
    check_access(["lab/new"])
    with pytest.raises(ResourceError, match="cannot write to tester/new"):
        check_access(["tester/new"])
