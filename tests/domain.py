"""Synthetic Zeek logs of a Windows domain."""

from zeek import HOST, Logs

CONTROLLER = "10.0.1.1"


class DomainLogs(Logs):
    def call_rpc(self, at, endpoint, operation, server=CONTROLLER, host=HOST):
        fields = {"named_pipe": "49667", "endpoint": endpoint, "operation": operation}
        self.rows["dce_rpc"].append(self.connect(at, server, 49667, host) | fields)

    def log_in(self, at, user, succeeded, server=CONTROLLER, host=HOST):
        fields = {"username": user, "hostname": "DESK1", "domainname": "LAB", "success": succeeded}
        self.rows["ntlm"].append(self.connect(at, server, 445, host) | fields)

    def request_ticket(self, at, service, cipher="rc4-hmac", user="alice", host=HOST, **changes):
        fields = {"request_type": "TGS", "client": f"{user}/LAB", "service": service}
        fields |= {"success": True, "cipher": cipher, "forwardable": True} | changes
        self.rows["kerberos"].append(self.connect(at, CONTROLLER, 88, host) | fields)

    def write_file(self, at, share, name, server):
        fields = {
            "action": "SMB::FILE_WRITE",
            "path": rf"\\server\{share}",
            "name": name,
            "size": 9,
        }
        self.rows["smb_files"].append(self.connect(at, server, 445) | fields)

    def sweep(self, at, host, servers, repeat_count=5):
        for index, server in enumerate(servers * repeat_count):
            self.connect(at + index, server, 445, host, sent=4000 + 900 * index)

    def write(self, folder, kinds=None):
        return super().write(folder, kinds or tuple(self.rows))
