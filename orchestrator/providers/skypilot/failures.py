"""Classifies a failed launch by what the supervisor should do about it.

SkyPilot reports nearly everything as "resources unavailable", so the provider's own error is taken from SkyPilot's
logs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.providers.base import LaunchError, RefusalKind
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import Scope

# This matches the exception at the end of a traceback, whose message may take several lines.
_EXCEPTION = re.compile(
    r"(?m)^(?:\w+\.)*(\w*(?:Error|Exception|Credentials|Configs|Exit)\w*): *"
    r"(\S.*(?:\n(?!\s|Traceback|Terminating).+)*)"
)
_LINE_PREFIX = re.compile(r"(?m)^[A-Z] \d\d-\d\d [\d:.]+ (?:PID=\d+ )?\S+\] ?")
_LOGGED_ERROR = re.compile(
    r"(?:run_instances error:|create_instances:|Got return codes?|handler error:|Boto3 error:) *(\S.*)"
)
# This matches a status code, but not the same digits in a size or a version, as in uv's "torch (502.2MiB)".
_HTTP_STATUS = r"(?<!\d\.)\b(?:{})\b(?!\.\d)"
_SERVER_ERROR = _HTTP_STATUS.format("50[0234]")
_HOST_TROUBLE = re.compile(
    r"timed out|time-?out|dns error|resolve host|connection (?:reset|refused|closed)|error sending request|"
    rf"network is unreachable|no space left|input/output error|{_SERVER_ERROR}|failed to (?:fetch|download|extract)|"
    rf"{_HTTP_STATUS.format(429)}|\bkilled\b|unexpected end|driver, \d+, is too old",
    re.IGNORECASE,
)
_RATE_LIMITED = r"RequestLimitExceeded|rate.?limit|too many requests|Throttl|RATE_EXCEEDED"
_FAILS_ON_ANY_MACHINE = re.compile(
    r"no solution found|no matching distribution|command not found|manifest unknown|no matching manifest|"
    r"pull access denied|invalid reference format|authentication required|exec format error",
    re.IGNORECASE,
)
# These providers' catalogs list every machine. The other catalogs hold only what was in stock when they were made,
# which happens every few hours.
_FULL_CATALOGS = {"aws", "azure", "do", "gcp", "lambda", "nebius", "oci", "paperspace", "scp"}
_NOT_IN_CATALOG = re.compile(
    r"Invalid (?:instance type|region|zone)|No instance type \S+ found|Catalog does not contain|No launchable resource"
)
# AWS has a quota of vCPUs in each region for each of these groups of instance families. The values are the group's
# name, and the codes of its spot quota and its on-demand quota.
_AWS_QUOTAS = {
    ("g", "vt"): ("G and VT", "L-3819A6DF", "L-DB2E81BA"),
    ("p",): ("P", "L-7212CCBC", "L-417A185B"),
    (*"acdhimrtz",): ("Standard", "L-34B43A08", "L-1216C47A"),
}


def _account_scope(_: Offer) -> Scope:
    return Scope()


def _region_scope(offer: Offer) -> Scope:
    return Scope(region=offer.region)


def _zone_scope(offer: Offer) -> Scope:
    return Scope(region=offer.region, zone=offer.zone)


def _instance_type_scope(offer: Offer) -> Scope:
    return Scope(region=offer.region, zone=offer.zone, instance_type=offer.instance_type)


@dataclass(frozen=True)
class _Rule:
    """Classifies the error messages that match `pattern`."""

    pattern: str
    kind: RefusalKind
    scope: Callable[[Offer], Scope] | None = None  # This returns the offers that would fail in the same way.
    fix: str = ""


_RULES = (  # The first rule that matches decides.
    _Rule(rf"{_RATE_LIMITED}|local server .* is busy", "unknown"),
    _Rule(
        r"ServiceLinkedRoleCreationNotPermitted",
        "denied",
        lambda _: Scope(spot=True),
        "Have an administrator run `aws iam create-service-linked-role --aws-service-name spot.amazonaws.com`.",
    ),
    _Rule(r"AuthFailure|OptInRequired", "credentials", _region_scope, "Enable the region, or check the key."),
    _Rule(r"zone \S+ is not enabled", "rejected", _zone_scope),
    _Rule(
        r"PendingVerification", "denied", _region_scope, "AWS is validating the account, which takes up to four hours."
    ),
    _Rule(
        r"service control policy|RequestDisallowedByPolicy",
        "denied",
        _region_scope,
        "Your organisation's policy forbids it.",
    ),
    _Rule(
        r"UnauthorizedOperation|AccessDenied|AuthorizationFailed|PERMISSION_DENIED|not authorized to|forbidden_action",
        "denied",
        _account_scope,
        "Give the key this right.",
    ),
    _Rule(
        r"account.inactive|invalid-address|DisabledSubscription|\(Blocked\)|Free Tier|billing.*disabled",
        "denied",
        _account_scope,
        "Finish setting the account up, with a way to pay.",
    ),
    _Rule(
        r"unauthori[sz]ed|invalid.api.key|api key is invalid|ExpiredToken|InvalidClientToken|"
        r"invalid ?cloud ?credentials|CloudUserIdentityError|NoCloudAccessError|(?:is|are) not enabled",
        "credentials",
        _account_scope,
        "`orch doctor` checks the key.",
    ),
    _Rule(
        r"spend(?:ing)? limit|\bbalance\b|insufficient.(?:funds|credit)",
        "quota",
        _account_scope,
        "Add funds to the account.",
    ),
    _Rule(r"GPUS_ALL_REGIONS|global/quota-exceeded", "quota", _account_scope, "Ask the provider to raise this quota."),
    _Rule(
        r"VolumeLimitExceeded|AddressLimitExceeded|SSD_TOTAL_GB",
        "quota",
        _region_scope,
        "Ask the provider to raise it.",
    ),
    _Rule(r"LowPriorityCores", "quota", lambda offer: Scope(region=offer.region, spot=True), "Raise the spot quota."),
    _Rule(r"quota|limit ?exceeded|CountExceeded", "quota"),
    _Rule(r"spot \w+ (?:are|is) no longer offered", "rejected", lambda _: Scope(spot=True)),
    _Rule(
        r"default VPC|No VPC with name|VPC_NOT_FOUND",
        "rejected",
        _region_scope,
        "Run `aws ec2 create-default-vpc` there, or name a VPC in ~/.sky/config.yaml.",
    ),
    _Rule(r"\(Unsupported\)|No usable subnets|No image found|Invalid instance type", "rejected", _instance_type_scope),
    _Rule(r"Operating system is not valid", "rejected", lambda offer: Scope(instance_type=offer.instance_type)),
    _Rule(r"NotSupportedError|InvalidCloudConfigs|invalid cloud config", "rejected", _account_scope),
    _Rule(
        r"insufficient.?(?:\w+)?capacity|(?:no|not enough|out of|out of host|sufficient) (?:spot )?capacity|"
        r"no longer any instances|no instances currently available|not have (?:the|enough) resources|"
        r"not.?enough.?resources|RESOURCE_POOL_EXHAUSTED|SkuNotAvailable|Allocation(?:Failed|Request)|"
        r"SpotMaxPriceTooLow|UnfulfillableCapacity|out.of.stock|sold out|no available|could not find an offer|"
        r"STOCKOUT|no hosts available|size is not available|instances are available|took the machine away",
        "capacity",
    ),
)
_UNANSWERED = re.compile(
    rf"timed out|time-?out|Connection\w*Error|connection (?:aborted|reset)|{_SERVER_ERROR}|"
    r"internal.?(?:server.)?error|service.?unavailable|cannot be parsed|Expecting value|no answer in|RequestCancelled",
    re.IGNORECASE,
)


def error_messages(error: BaseException, log: str, provision_log: str) -> list[str]:
    """Returns the error messages of a failed launch, from SkyPilot's logs and its exception, with the root cause first.

    SkyPilot tears a failed launch down, and any errors from the teardown come later in the list or are left out.
    """
    provision_log = _LINE_PREFIX.sub("", provision_log)
    trace = provision_log.partition("Stacktrace:")[2].partition("the failed cluster.")[0]
    raised = [f"{kind}: {text}" for kind, text in _EXCEPTION.findall(trace) if kind != "SystemExit"]
    failures = [*getattr(error, "failover_history", ()), error]
    messages = (
        raised
        + _LOGGED_ERROR.findall(provision_log + log)
        + [f"{type(failure).__name__}: {failure}" for failure in failures]
    )
    return [" ".join(message.split()) for message in messages]


def classify_launch_failure(offer: Offer, messages: Sequence[str]) -> LaunchError:
    """Classifies a failure from before the machine was up, by the first message that is recognised.

    SkyPilot's ResourcesUnavailableError only guesses at the cause, so it counts only if there is no other message.
    """
    provider_messages = [
        message for message in messages if not message.startswith("ResourcesUnavailableError")
    ] or messages[:1]
    for message in provider_messages:
        text = _for_display(message)
        if offer.provider not in _FULL_CATALOGS and _NOT_IN_CATALOG.search(message):
            return LaunchError("capacity", f"It is sold out, by the newest catalog of {offer.provider}'s stock.")
        if rule := next((rule for rule in _RULES if re.search(rule.pattern, message, re.IGNORECASE)), None):
            scope, fix = rule.scope and rule.scope(offer), rule.fix
            if rule.kind == "quota" and scope is None:
                scope, fix = _quota_scope_and_fix(offer, message)
            return LaunchError(rule.kind, f"{text} {fix}".strip(), scope=scope)
        if _UNANSWERED.search(message):
            return LaunchError("unknown", text, unconfirmed=True)
    # An error that escaped SkyPilot's own handling may have left the request for the machine under way.
    text = " ".join(dict.fromkeys(map(_for_display, provider_messages[:2])))
    return LaunchError("rejected", text, unconfirmed=not messages[-1].startswith("ResourcesUnavailableError"))


def _for_display(message: str) -> str:
    """Returns the message without the exception's name and the provider's boilerplate, cut to a readable length."""
    text = re.sub(r"^\w+: | ?(Encoded authorization failure message|To request quotas, check).*", "", message)
    return text[:500].rstrip(". ") + "."


def _quota_scope_and_fix(offer: Offer, message: str) -> tuple[Scope, str]:
    """Returns the offers that the same quota would refuse, and the advice on raising it."""
    scope = Scope(region=offer.region, spot=offer.spot)
    # Unless the quota is zero, a smaller machine may still fit.
    if "no quota" not in message and not re.search(r"limit(?: of|:) 0\b", message, re.IGNORECASE):
        scope = scope.replace(least_vcpus=(offer.vcpus or 0) * offer.nodes)
    for families, (name, spot_code, on_demand_code) in _AWS_QUOTAS.items():
        if offer.provider == "aws" and (offer.instance_type or "").startswith(families):
            quota = f"All {name} Spot Instance Requests" if offer.spot else f"Running On-Demand {name} instances"
            vcpus = (offer.vcpus or 0) * offer.nodes
            code = spot_code if offer.spot else on_demand_code
            fix = f'Raise the EC2 quota "{quota}" ({code}) in {offer.region} to leave {vcpus:g} vCPUs free.'
            return scope.replace(families=families), fix
    return scope.replace(gpu=offer.gpu), f"Ask {offer.provider} to raise this quota."


def classify_boot_failure(messages: Sequence[str]) -> LaunchError:
    """Classifies a failure of SkyPilot to install its runtime or start the image, on a machine that was up."""
    message = messages[-1].partition(": ")[2]
    kind: RefusalKind = (
        "setup" if _FAILS_ON_ANY_MACHINE.search(message) and not _HOST_TROUBLE.search(message) else "bad_host"
    )
    return LaunchError(kind, f"The machine could not be set up: {message[:300]}{message[300:][-500:]}")


def classify_setup_failure(log_tail: str) -> LaunchError:
    """Classifies a failure of orch's own set-up on the machine, by the end of its log."""
    kind: RefusalKind = "bad_host" if _HOST_TROUBLE.search(log_tail) else "setup"
    return LaunchError(kind, f"Installing on the machine failed:\n{log_tail}")


def is_transient(message: str) -> bool:
    """Returns whether the message suggests an outage, or trouble with only one host."""
    return bool(
        _HOST_TROUBLE.search(message) or _UNANSWERED.search(message) or re.search(_RATE_LIMITED, message, re.IGNORECASE)
    )
