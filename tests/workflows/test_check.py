"""`check` of `workflows`."""

import pytest
import yaml

HEAD = "agent: orders\nworkflows:\n  w:\n    steps:\n      first: {call: agent://a, action: x}\n      second:\n"
CALL = "call: agent://a\naction: x\n"
# The lines of the step `second`, the first of which is line 7 of the file.
FAULTS = [
    (CALL + "needs:\n- first\n- frist", 11, 'there is no step "frist"; the nearest is `first`'),
    (CALL + "needs: [second]", 9, "a loop: second needs second"),
    (CALL + "when: input.price >", 9, "is not valid CEL at column"),
    (CALL + "input:\n  currency: EUR", 9, "there is no variable `EUR`"),
    (CALL + "input: sizeof(input)", 9, "there is no function `sizeof`"),
    (CALL + "input: steps.third", 9, 'there is no step "third"'),
    (CALL + "input: steps.first.id", 9, "`needs` does not lead to `first`"),
    (CALL + "input: steps.second", 9, "`needs` does not lead to `second`"),
    (CALL + "input: item", 9, "only to an `input` under `for_each`"),
    (CALL + "input: " + "(" * 500 + "1" + ")" * 500, 9, "is not valid CEL"),
    (CALL + "input: " + "1+" * 1500 + "1", 9, "Recursion limit"),
    (CALL + "input: " + "x" * 5000, 9, "at most 4096 bytes"),
    (CALL + "compensate:\n  action: y\n  input: input.", 11, "is not valid CEL"),
    (CALL + "compensate: {input: input}", 9, "the key `action` is missing"),
    (CALL + "timeout: 30", 9, "write it with a unit"),
    (CALL + "compensation: {action: y}", 9, "the nearest is `compensate`"),
    (CALL + "publish: topic://a", 9, "either `call` or `publish`"),
    ("call: agent://a", 6, "the key `action` is missing"),
    ("action: x", 6, "exactly one of `call`, `publish` and `race`"),
    ("race: [{call: agent://a, action: x}]", 7, "a race has 2 to 32 calls"),
    ("race:\n- {call: agent://a, action: x}\n- {call: agent://b}", 9, "the key `action` is missing"),
]


def check(mesh, text, *flags):
    (mesh.folder / "config.yaml").write_text(text)
    return mesh.cli("check", "config.yaml", *flags)


def second(lines):
    return HEAD + "".join(f"        {line}\n" for line in lines.split("\n"))


@pytest.mark.parametrize(("lines", "number", "cause"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_with_its_line(mesh, lines, number, cause):
    checked = check(mesh, second(lines))
    assert checked.returncode == 1
    assert f"config.yaml:{number}: workflows.w.steps.second" in checked.stderr
    assert cause in checked.stderr


def test_a_loop_is_named_without_the_steps_that_only_lead_to_it(mesh):
    needs = {"tail": "a", "a": "b", "b": "c", "c": "a"}
    steps = "".join(f"      {name}: {{needs: [{need}], publish: topic://t}}\n" for name, need in needs.items())
    checked = check(mesh, f"agent: orders\nworkflows:\n  w:\n    steps:\n{steps}")
    assert "config.yaml:6: workflows.w.steps.a.needs: a loop: a needs b needs c needs a" in checked.stderr


def test_a_bad_output_is_named_with_its_line(mesh):
    assert "config.yaml:9: workflows.w.output: " in check(mesh, second(CALL.strip()) + "    output: steps.x\n").stderr


def test_a_printed_workflow_reads_back_the_same(mesh):
    printed = check(mesh, second(CALL + "needs: [first]\ninput: {a: null, b: [steps.first]}"), "--print").stdout
    assert yaml.safe_load(printed)["workflows"]["w"]["steps"]["second"]["input"] == {"a": None, "b": ["steps.first"]}
    assert check(mesh, printed, "--print").stdout == printed
