"""The dimensions of a model's vision tower, in the form that the planner needs."""

TOWER_KEYS = (
    *("hidden_size", "embed_dim", "intermediate_size", "mlp_ratio", "num_hidden_layers", "depth", "patch_size"),
    *("num_attention_heads", "num_heads", "deepstack_visual_indexes"),
)
