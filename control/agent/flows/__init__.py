"""Carries flow records from the backend's observer to the flow log and to dpctl."""
