"""The checkpoint engine: it saves live tensors while training goes on, and streams them back on any rank count."""
