"""F5 BIG-IP, through AS3."""
