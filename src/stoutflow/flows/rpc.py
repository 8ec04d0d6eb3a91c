"""Names of DCE/RPC interfaces and operations, as Zeek logs them. Only those in use are listed."""

INTERFACE_NAMES = {
    "e3514235-4b06-11d1-ab04-00c04fc2dcd2": "drsuapi",
    "367abb81-9844-35f1-ad32-98f038001003": "svcctl",
    "1ff70682-0a51-30e8-076d-740be8cee98b": "atsvc",
    "86d35949-83c9-4044-b424-db363231fd0c": "ITaskSchedulerService",
    "9556dc99-828c-11cf-a37e-00aa003240c7": "IWbemServices",
    "f309ad18-d86a-11d0-a075-00c04fb68820": "IWbemLevel1Login",
    "000001a0-0000-0000-c000-000000000046": "IRemoteSCMActivator",
    "12345678-1234-abcd-ef00-01234567cffb": "netlogon",
    "12345778-1234-abcd-ef00-0123456789ac": "samr",
    "12345778-1234-abcd-ef00-0123456789ab": "lsarpc",
    "4b324fc8-1670-01d3-1278-5a47bf6ee188": "srvsvc",
    "6bffd098-a112-3610-9833-46c3f87e345a": "wkssvc",
    "338cd001-2244-31f1-aaaa-900038001003": "winreg",
    "12345678-1234-abcd-ef00-0123456789ab": "spoolss",
    "e1af8308-5d1f-11c9-91a4-08002b14a0fa": "epmapper",
}
OPERATION_NAMES = {
    "drsuapi": {0: "DRSBind", 1: "DRSUnbind", 3: "DRSGetNCChanges", 5: "DRSReplicaAdd"}
    | {12: "DRSCrackNames", 16: "DRSDomainControllerInfo", 17: "DRSAddEntry"},
    "svcctl": {0: "CloseServiceHandle", 1: "ControlService", 2: "DeleteService"}
    | {11: "ChangeServiceConfigW", 12: "CreateServiceW", 15: "OpenSCManagerW", 16: "OpenServiceW"}
    | {19: "StartServiceW", 23: "ChangeServiceConfigA", 24: "CreateServiceA", 31: "StartServiceA"}
    | {27: "OpenSCManagerA", 28: "OpenServiceA"}
    | {44: "CreateServiceWOW64A", 45: "CreateServiceWOW64W"},
    "atsvc": {0: "NetrJobAdd"},
    "ITaskSchedulerService": {1: "SchRpcRegisterTask", 12: "SchRpcRun", 13: "SchRpcDelete"},
    "IWbemServices": {20: "ExecQuery", 24: "ExecMethod", 25: "ExecMethodAsync"},
    "IWbemLevel1Login": {6: "NTLMLogin"},
    "IRemoteSCMActivator": {3: "RemoteGetClassObject", 4: "RemoteCreateInstance"},
    "netlogon": {4: "NetrServerReqChallenge", 5: "NetrServerAuthenticate"}
    | {6: "NetrServerPasswordSet", 15: "NetrServerAuthenticate2", 26: "NetrServerAuthenticate3"}
    | {30: "NetrServerPasswordSet2"},
    "epmapper": {3: "ept_map"},
}
