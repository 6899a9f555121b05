"""Messages at a broker, as their sender's operator sees them."""

import pytest
from durable.support import post
from harness import wait_for
from operating.support import command, get


@pytest.mark.servers
def test_a_message_at_a_broker_is_listed_and_cannot_be_taken_back(nats_fleet):
    fleet = nats_fleet
    orders = fleet.sender()
    post(orders, to=fleet.stock, message_id="m")
    wait_for(lambda: [peer["states"] for peer in get(orders, "/backlog")] == [{"published": 1}])
    assert command(orders, "messages", "cancel", "m").startswith("cancelled 0; 1 had already been sent")
    [message] = get(orders, "/messages?state=published")["messages"]
    assert (message["message_id"], message["peer"], message["cancelling"]) == ("m", fleet.stock, True)
