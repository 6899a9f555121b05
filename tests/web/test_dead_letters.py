"""Dead letters, in Chromium."""

import re

import pytest
from durable.support import dead_letters, emptied, in_turn, post, post_all, reaches
from harness import Reply, wait_for
from playwright.sync_api import expect
from web.support import HOSTILE, STEPS, answer_dialog, rows, summary, tab, tile

pytestmark = pytest.mark.servers


def test_a_dead_letter_is_found_read_and_replayed(stock, orders, visit):
    location = post(orders, payload={"note": "<b>bold</b>", "id": 2**63 + 1}, message_id=HOSTILE)
    post(orders, message_id="other")
    emptied(orders)
    page = visit(orders)
    expect(tile(page, "Dead letters")).to_have_text("2")
    tab(page, "Dead letters").click()
    rows(page, "stock/v1", "agent_failed").get_by_role("link", name=HOSTILE).click()
    expect(page.locator(".excerpt")).to_have_text("""The agent's 500: {"error":"the disk is full"}""")
    for text in ['"note": "<b>bold</b>"', '"id": 9223372036854775809']:
        expect(page.locator(".block pre")).to_contain_text(text)
    expect(page.locator("main img, pre b")).to_have_count(0)

    stock.answer = in_turn("mended")
    page.get_by_role("button", name="Replay").press("Enter")
    assert reaches_again(orders, location)["reply"]["payload"] == "mended"
    expect(rows(page, "Replayed at", "completed", "The agent answered 200")).to_have_count(1)
    expect(page.get_by_role("button")).to_have_count(0)
    page.reload()
    expect(page.get_by_text("Not a dead letter now")).to_be_visible()
    page.get_by_role("link", name="completed").click()
    expect(page.get_by_label("Message id")).to_have_value(HOSTILE)
    assert [letter["message_id"] for letter in dead_letters(orders).json] == ["other"]


def test_a_letter_that_fails_again_is_back_in_its_own_view_with_the_new_cause(stock, orders, visit):
    reaches(orders, post(orders, message_id="m"), "dead")
    page = visit(orders, "dead-letters?id=m")
    for replays, cause in enumerate(["the index is corrupt", HOSTILE], 1):
        stock.answer = in_turn(Reply(500, cause.encode(), {"Content-Type": "text/plain"}))
        page.get_by_role("button", name="Replay").click()
        expect(rows(page, "Replayed at", "It has failed again", f"The agent's 500: {cause}")).to_have_count(1)
        expect(page.locator("[data-title=Replays]")).to_have_text(str(replays))
    expect(page.locator("main img")).to_have_count(0)


def test_a_row_far_down_the_list_stays_in_place_and_tells_what_became_of_it(stock, orders, visit):
    post_all(orders, range(40))
    emptied(orders)
    stock.answer = in_turn("mended")
    page = visit(orders, "dead-letters")
    row = rows(page).nth(35)
    name = row.get_by_role("link").first.inner_text()
    row.get_by_role("button", name="Replay").press("Enter")
    expect(row).to_contain_text(re.compile(f"{name}.*Replayed at .*completed"))
    expect(row.get_by_role("status")).to_be_in_viewport()
    expect(summary(page)).to_have_text("39 dead letters")
    page.keyboard.press("Tab")
    expect(rows(page).nth(36).get_by_role("link").first).to_be_focused()


def reaches_again(orders, location):
    wait_for(lambda: orders.call("GET", location).json["state"] != "dead", "the replay")
    return reaches(orders, location)


def test_dropping_and_replaying_all_ask_first(stock, orders, visit):
    first, *others = (post(orders, message_id=name) for name in "abc")
    emptied(orders)
    stock.answer = in_turn("mended")
    page = visit(orders, "dead-letters")
    for name in ["Drop all 3", "Replay all 3", "Drop a"]:
        answer_dialog(page, accept=False)
        page.get_by_role("button", name=name, exact=True).click()
    for name, done in [("Drop a", "Dropped at"), ("Replay all 2", "Replayed 2 messages")]:
        answer_dialog(page, accept=True)
        page.get_by_role("button", name=name, exact=True).click()
        expect(page.get_by_text(done)).to_be_visible()
    expect(summary(page)).to_contain_text("Now: 0 dead letters")
    reaches(orders, first, "cancelled")
    for location in others:
        reaches(orders, location)


@pytest.mark.parametrize(("verb", "done", "calls"), [("Drop", "Dropped", 1), ("Replay", "Replayed", 2)])
def test_a_rows_button_leaves_the_other_subscribers_copy(mesh, orders, visit, verb, done, calls):
    config = {"subscribe": {"topic://placed": None}, "delivery": {"max_attempts": 1}}
    stock, billing = (mesh.serve(name, in_turn(Reply(500), "mended"), **config) for name in ["stock", "billing"])
    post(orders, to="topic://placed", message_id="e")
    emptied(orders)
    page = visit(orders, "dead-letters")
    answer_dialog(page, accept=True)
    rows(page, "stock").get_by_role("button", name=verb).click()
    expect(rows(page, "stock")).to_contain_text(done)
    emptied(orders)
    assert [letter["to"] for letter in dead_letters(orders).json] == ["agent://billing"]
    assert (len(stock.requests), len(billing.requests)) == (calls, 1)
    expect(rows(page).filter(has=page.get_by_role("button"))).to_have_text([re.compile("billing")])


@pytest.mark.parametrize(("verb", "done"), [("Drop", "Dropped"), ("Replay", "Replayed")])
def test_all_means_the_letters_that_were_listed(mesh, stock, orders, visit, verb, done):
    # It is the oldest message, and yet the last to become a dead letter.
    late = post(orders, to="agent://late/v1", message_id="late")
    for location in post_all(orders, range(2)):
        reaches(orders, location, "dead")
    stock.answer = in_turn("mended")
    page, questions = visit(orders, "dead-letters"), []

    def fail_one_more(dialog):
        questions.append(dialog.message)
        mesh.serve("late", in_turn(Reply(500), "mended"), delivery={"max_attempts": 1})
        reaches(orders, late, "dead")
        dialog.accept()

    page.once("dialog", fail_one_more)
    page.get_by_role("button", name=f"{verb} all").click()
    expect(summary(page)).to_have_text(re.compile(f"{done} 2 messages at .* Now: 1 dead letter$"))
    assert [(letter["message_id"], letter["replays"]) for letter in dead_letters(orders).json] == [("late", 0)]
    assert questions[0].startswith(f"{verb} 2 dead letters?")


def test_credentials_are_hidden_in_a_dead_letter_and_a_run(mesh, stock, visit):
    orders = mesh.sidecar("orders", workflows={"place": {"steps": STEPS}})
    payload = {"password": "hunter2"}
    reaches(orders, post(orders, payload=payload, message_id="m"), "dead")
    orders.call("POST", "/api/v1/workflows/place", json=payload, headers={"Idempotency-Key": "r"})
    for view in ["dead-letters?id=m", "workflows?id=r"]:
        page = visit(orders, view)
        expect(page.locator(".block pre")).to_contain_text('"password"')
        assert '"password": "hidden"' in page.locator(".block pre").inner_text() and "hunter2" not in page.content()


def test_an_id_that_a_browser_takes_for_a_folder_replays_no_other_letter(stock, orders, visit):
    for name in [".", "other"]:
        post(orders, message_id=name)
    emptied(orders)
    page = visit(orders, "dead-letters")
    page.get_by_role("button", name="Replay .").click()
    expect(page.get_by_role("alert")).to_contain_text("Use the command line")
    assert [letter["replays"] for letter in dead_letters(orders).json] == [0, 0]


def test_many_dead_letters_come_in_pages_and_are_counted_before_all_are_dropped(mesh, visit):
    orders = mesh.sidecar("orders", delivery={"max_age": "1ms"})
    for _ in range(2):
        post_all(orders, range(515))
    emptied(orders)
    page, questions = visit(orders, "dead-letters"), []
    expect(rows(page)).to_have_count(100)
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("link", name="First page")).to_be_visible()
    page.goto(f"http://{orders.admin}/#dead-letters?after={dead_letters(orders).json[-1]['seq']}")
    expect(rows(page)).to_have_count(30)
    expect(page.get_by_role("link", name="Next page")).to_have_count(0)
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    page.get_by_role("button", name="Drop all 1,030").click()
    expect(page.get_by_text("Dropped 1,030 messages")).to_be_visible()
    assert questions[0].startswith("Drop all 1,030 dead letters, and any that arrive meanwhile?")
    assert dead_letters(orders).json == []
