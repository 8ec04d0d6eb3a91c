"""Registry of the cloud, firewall, resolver and endpoint log formats."""

from stoutflow.read.formats.asa import ASA_LINES
from stoutflow.read.formats.aws import AWS, AWS_JSON, AWS_LINES
from stoutflow.read.formats.azure import AZURE_LINES
from stoutflow.read.formats.bind import BIND_LINES
from stoutflow.read.formats.dnsmasq import DNSMASQ_LINES
from stoutflow.read.formats.ecs import ECS, ECS_LINES
from stoutflow.read.formats.fortigate import FORTIGATE_LINES
from stoutflow.read.formats.gcp import GCP_LINES
from stoutflow.read.formats.paloalto import PALO_ALTO_LINES
from stoutflow.read.formats.pf import PF_LINES
from stoutflow.read.formats.route53 import ROUTE53_LINES
from stoutflow.read.formats.squid import SQUID_LINES
from stoutflow.read.formats.sysmon import SYSMON_LINES
from stoutflow.read.formats.unbound import UNBOUND_LINES
from stoutflow.read.formats.windows_firewall import WINDOWS_LINES

# A line belongs to the first format that matches. ECS retains cloud keys, so it precedes them.
LINE_FORMATS = (
    *(SYSMON_LINES, ECS_LINES, AZURE_LINES, GCP_LINES, ROUTE53_LINES, AWS_JSON),
    *(PF_LINES, FORTIGATE_LINES, PALO_ALTO_LINES, WINDOWS_LINES, SQUID_LINES),
    *(DNSMASQ_LINES, UNBOUND_LINES, BIND_LINES, ASA_LINES, AWS_LINES),
)
TABLE_FORMATS = (ECS, AWS)  # also exported as CSV or Parquet
