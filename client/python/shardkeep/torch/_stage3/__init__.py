"""Implements level "p_g_os", at which a rank holds only a shard of each large parameter."""
