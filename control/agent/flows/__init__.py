"""Connection records, from the backend's observer to the flow log and to dpctl."""

from control.agent.flows.hub import Flows

__all__ = ["Flows"]
