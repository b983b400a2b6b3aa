"""The layer's row for any length, on a user's typical lengths."""

from tests.layer_tuning.conftest import KEY

LOOSE = f"--shape=q_len=1,batch=8,kv_len=131072,{KEY}"


def test_the_layer_and_its_attention_are_searched_and_checked_on_them(company):
    company.script(gains={"decode:toy.id2": 4})
    company.tune(LOOSE)

    company.tune(LOOSE, "--lengths=2000,90000")

    assert {(trial.get("kv_len"), trial.get("lengths")) for trial in company.card.log("trial")} == {
        (131072, "2000+90000")
    }
    assert {row["shape"]["lengths"] for row in company.rows()} == {"2000+90000"}
    assert company.run("check", "layer_step").status == 0
    assert {race["lengths"] for race in company.card.log("steps")} == {"2000+90000"}
    assert "toy.id2" in company.run("show", "layer_step", LOOSE).stdout
