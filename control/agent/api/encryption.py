"""What `dpctl status` and `dpctl nodes` say of encryption. Neither ever sees the private key."""

from collections import Counter
from typing import Any

from control.agent.view import AgentView
from dataplane.node.encryption.sessions import PeerState


def encryption_status(view: AgentView) -> dict[str, Any]:
    encryption = view.network.encryption
    key = config.key if (config := encryption.config) else None
    counts = Counter(encryption.states().values())
    return {
        "mode": view.options.encryption,
        "publicKey": key.public_key if key else None,
        "port": key.port if key else None,
        "podRanges": list(map(str, config.pod_ranges if config else ())),
        "peers": {state.value: counts[state] for state in PeerState if counts[state]},
    }
