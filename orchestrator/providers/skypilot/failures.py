"""Sort a failed launch by what the supervisor should do about it.

SkyPilot reports nearly everything as "resources unavailable"; the provider's own words are in its logs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.providers.base import LaunchError, Refusal
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import Scope

_EXCEPTION = re.compile(  # As a traceback ends, perhaps over several lines.
    r"(?m)^(?:\w+\.)*(\w*(?:Error|Exception|Credentials|Configs|Exit)\w*): *"
    r"(\S.*(?:\n(?!\s|Traceback|Terminating).+)*)"
)
_LINE_PREFIX = re.compile(r"(?m)^[A-Z] \d\d-\d\d [\d:.]+ (?:PID=\d+ )?\S+\] ?")
_WARNED = re.compile(
    r"(?:run_instances error:|create_instances:|Got return codes?|handler error:|Boto3 error:) *(\S.*)"
)
_STATUS = r"(?<!\d\.)\b(?:{})\b(?!\.\d)"  # Not a part of a size or a version, as in uv's "torch (502.2MiB)".
_SERVER_ERROR = _STATUS.format("50[0234]")
_HOST_TROUBLE = re.compile(
    r"timed out|time-?out|dns error|resolve host|connection (?:reset|refused|closed)|error sending request|"
    rf"network is unreachable|no space left|input/output error|{_SERVER_ERROR}|failed to (?:fetch|download|extract)|"
    rf"{_STATUS.format(429)}|\bkilled\b|unexpected end|driver, \d+, is too old",
    re.IGNORECASE,
)
_BUSY = r"RequestLimitExceeded|rate.?limit|too many requests|Throttl|RATE_EXCEEDED"
_ANY_MACHINE = re.compile(
    r"no solution found|no matching distribution|command not found|manifest unknown|no matching manifest|"
    r"pull access denied|invalid reference format|authentication required|exec format error",
    re.IGNORECASE,
)
# The other providers' catalogs hold only what was in stock when they were made, and are made anew every few hours.
_FULL_CATALOGS = {"aws", "azure", "do", "gcp", "lambda", "nebius", "oci", "paperspace", "scp"}
_NOT_IN_CATALOG = re.compile(
    r"Invalid (?:instance type|region|zone)|No instance type \S+ found|Catalog does not contain|No launchable resource"
)
# AWS counts vCPUs, by region and market, for each of these groups of instance families.
_AWS_QUOTAS = {
    ("g", "vt"): ("G and VT", "L-3819A6DF", "L-DB2E81BA"),
    ("p",): ("P", "L-7212CCBC", "L-417A185B"),
    (*"acdhimrtz",): ("Standard", "L-34B43A08", "L-1216C47A"),
}


def _account(_: Offer) -> Scope:
    return Scope()


def _region(offer: Offer) -> Scope:
    return Scope(region=offer.region)


def _place(offer: Offer) -> Scope:
    return Scope(region=offer.region, zone=offer.zone)


def _machine_type(offer: Offer) -> Scope:
    return Scope(region=offer.region, zone=offer.zone, instance_type=offer.instance_type)


@dataclass(frozen=True)
class _Rule:
    words: str
    kind: Refusal
    scope: Callable[[Offer], Scope] | None = None
    fix: str = ""


_RULES = (  # The first that matches decides.
    _Rule(rf"{_BUSY}|local server .* is busy", "unknown"),
    _Rule(
        r"ServiceLinkedRoleCreationNotPermitted",
        "denied",
        lambda _: Scope(spot=True),
        "Have an administrator run `aws iam create-service-linked-role --aws-service-name spot.amazonaws.com`.",
    ),
    _Rule(r"AuthFailure|OptInRequired", "credentials", _region, "Enable the region, or check the key."),
    _Rule(r"zone \S+ is not enabled", "rejected", _place),
    _Rule(r"PendingVerification", "denied", _region, "AWS is validating the account, which takes up to four hours."),
    _Rule(
        r"service control policy|RequestDisallowedByPolicy", "denied", _region, "Your organisation's policy forbids it."
    ),
    _Rule(
        r"UnauthorizedOperation|AccessDenied|AuthorizationFailed|PERMISSION_DENIED|not authorized to|forbidden_action",
        "denied",
        _account,
        "Give the key this right.",
    ),
    _Rule(
        r"account.inactive|invalid-address|DisabledSubscription|\(Blocked\)|Free Tier|billing.*disabled",
        "denied",
        _account,
        "Finish setting the account up, with a way to pay.",
    ),
    _Rule(
        r"unauthori[sz]ed|invalid.api.key|api key is invalid|ExpiredToken|InvalidClientToken|"
        r"invalid ?cloud ?credentials|CloudUserIdentityError|NoCloudAccessError|(?:is|are) not enabled",
        "credentials",
        _account,
        "`orch doctor` checks the key.",
    ),
    _Rule(
        r"spend(?:ing)? limit|\bbalance\b|insufficient.(?:funds|credit)", "quota", _account, "Add funds to the account."
    ),
    _Rule(r"GPUS_ALL_REGIONS|global/quota-exceeded", "quota", _account, "Ask the provider to raise this quota."),
    _Rule(r"VolumeLimitExceeded|AddressLimitExceeded|SSD_TOTAL_GB", "quota", _region, "Ask the provider to raise it."),
    _Rule(r"LowPriorityCores", "quota", lambda offer: Scope(region=offer.region, spot=True), "Raise the spot quota."),
    _Rule(r"quota|limit ?exceeded|CountExceeded", "quota"),
    _Rule(r"spot \w+ (?:are|is) no longer offered", "rejected", lambda _: Scope(spot=True)),
    _Rule(
        r"default VPC|No VPC with name|VPC_NOT_FOUND",
        "rejected",
        _region,
        "Run `aws ec2 create-default-vpc` there, or name a VPC in ~/.sky/config.yaml.",
    ),
    _Rule(r"\(Unsupported\)|No usable subnets|No image found|Invalid instance type", "rejected", _machine_type),
    _Rule(r"Operating system is not valid", "rejected", lambda offer: Scope(instance_type=offer.instance_type)),
    _Rule(r"NotSupportedError|InvalidCloudConfigs|invalid cloud config", "rejected", _account),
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


def providers_words(error: BaseException, log: str, provision_log: str) -> list[str]:
    """The root cause first. SkyPilot tears a failed launch down, and what goes wrong then comes after."""
    provision_log = _LINE_PREFIX.sub("", provision_log)
    trace = provision_log.partition("Stacktrace:")[2].partition("the failed cluster.")[0]
    raised = [f"{kind}: {text}" for kind, text in _EXCEPTION.findall(trace) if kind != "SystemExit"]
    tried = [*getattr(error, "failover_history", ()), error]
    said = raised + _WARNED.findall(provision_log + log) + [f"{type(each).__name__}: {each}" for each in tried]
    return [" ".join(words.split()) for words in said]


def sort_launch_failure(offer: Offer, said: Sequence[str]) -> LaunchError:
    """The first words that are recognised decide. SkyPilot's own guesses, which come last, count only by themselves."""
    own = [words for words in said if not words.startswith("ResourcesUnavailableError")] or said[:1]
    for words in own:
        text = _shown(words)
        if offer.provider not in _FULL_CATALOGS and _NOT_IN_CATALOG.search(words):
            return LaunchError("capacity", f"It is sold out, by the newest catalog of {offer.provider}'s stock.")
        if rule := next((rule for rule in _RULES if re.search(rule.words, words, re.IGNORECASE)), None):
            scope, fix = rule.scope and rule.scope(offer), rule.fix
            if rule.kind == "quota" and scope is None:
                scope, fix = _quota(offer, words)
            return LaunchError(rule.kind, f"{text} {fix}".strip(), scope=scope)
        if _UNANSWERED.search(words):
            return LaunchError("unknown", text, unconfirmed=True)
    # An error that escaped SkyPilot's own handling may have left its create under way.
    text = " ".join(dict.fromkeys(map(_shown, own[:2])))
    return LaunchError("rejected", text, unconfirmed=not said[-1].startswith("ResourcesUnavailableError"))


def _shown(words: str) -> str:
    text = re.sub(r"^\w+: | ?(Encoded authorization failure message|To request quotas, check).*", "", words)
    return text[:500].rstrip(". ") + "."


def _quota(offer: Offer, words: str) -> tuple[Scope, str]:
    scope = Scope(region=offer.region, spot=offer.spot)
    if "no quota" not in words and not re.search(r"limit(?: of|:) 0\b", words, re.IGNORECASE):
        scope = scope.replace(least_vcpus=(offer.vcpus or 0) * offer.nodes)
    for families, (name, spot_code, on_demand_code) in _AWS_QUOTAS.items():
        if offer.provider == "aws" and (offer.instance_type or "").startswith(families):
            quota = f"All {name} Spot Instance Requests" if offer.spot else f"Running On-Demand {name} instances"
            vcpus = (offer.vcpus or 0) * offer.nodes
            code = spot_code if offer.spot else on_demand_code
            fix = f'Raise the EC2 quota "{quota}" ({code}) in {offer.region} to leave {vcpus:g} vCPUs free.'
            return scope.replace(families=families), fix
    return scope.replace(gpu=offer.gpu), f"Ask {offer.provider} to raise this quota."


def sort_boot_failure(said: Sequence[str]) -> LaunchError:
    """The machine was up, and SkyPilot could not install its runtime or start the image."""
    words = said[-1].partition(": ")[2]
    kind: Refusal = "setup" if _ANY_MACHINE.search(words) and not _HOST_TROUBLE.search(words) else "bad_host"
    return LaunchError(kind, f"The machine could not be set up: {words[:300]}{words[300:][-500:]}")


def sort_setup_failure(log_tail: str) -> LaunchError:
    kind: Refusal = "bad_host" if _HOST_TROUBLE.search(log_tail) else "setup"
    return LaunchError(kind, f"Installing on the machine failed:\n{log_tail}")


def may_pass(words: str) -> bool:
    """Whether it reads as an outage, or as one host's trouble."""
    return bool(_HOST_TROUBLE.search(words) or _UNANSWERED.search(words) or re.search(_BUSY, words, re.IGNORECASE))
