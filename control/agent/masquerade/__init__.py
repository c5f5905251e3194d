"""Which destinations are exempt from masquerade, by the flags and by ip-masq-agent's file."""
