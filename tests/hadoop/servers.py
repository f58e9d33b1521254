"""Hadoop's own mini-clusters for HDFS and YARN, in one JVM, and a client's view of them."""

import contextlib
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

import psutil
import pyspark
from py4j.java_gateway import DEFAULT_PORT, GatewayParameters, JavaGateway

from tests.hadoop.recipes import JARS, PACKED
from tests.harness import run
from tests.spark.faults import eventually
from tests.spark.scripts import executable

SPARK_JARS = Path(pyspark.__path__[0], "jars")
JAVA_HOME = os.environ.get("JAVA_HOME") or Path(shutil.which("java")).resolve().parents[1]
QUICK_JVM = "-XX:TieredStopAtLevel=1"
_SITE = {
    "fs.defaultFS": "hdfs://localhost:8020",
    "dfs.replication": 1,
    "yarn.resourcemanager.hostname": "localhost",
    "yarn.resourcemanager.am.max-attempts": 1,
    "yarn.minicluster.fixed.ports": "true",
    # Without these, the mini-cluster has no limits on memory, or leaves them to cgroups.
    "yarn.minicluster.control-resource-monitoring": "true",
    "yarn.nodemanager.resource.memory.enforced": "false",
    "yarn.minicluster.yarn.nodemanager.resource.memory-mb": 32768,
    "yarn.nodemanager.container-monitor.interval-ms": 1000,
    "yarn.nodemanager.disk-health-checker.enable": "false",
    "yarn.scheduler.capacity.root.queues": "default",
    "yarn.scheduler.capacity.root.default.capacity": 100,
    "yarn.scheduler.capacity.maximum-am-resource-percent": 1,
}
_SPARK_DEFAULTS = {
    "spark.yarn.jars": f"local:{SPARK_JARS}/*",
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": 2,
    **{f"spark.{jvm}.extraJavaOptions": QUICK_JVM for jvm in ("driver", "executor", "yarn.am")},
}


@dataclass(frozen=True)
class Cluster:
    folder: Path

    def shell(self, script, folder):
        """Runs commands as a user would, beside the packed environment."""
        for name in ("env", "env.tar.gz"):
            if not (folder / name).exists():
                (folder / name).symlink_to(PACKED / name)
        tools = [self.folder / "bin", PACKED / "env" / "bin", os.environ["PATH"]]
        result = run(
            ["sh", "-ec", script],
            folder,
            timeout=900,
            check=False,
            PATH=os.pathsep.join(map(str, tools)),
            PYTHONPATH="",
            HADOOP_CONF_DIR=str(self.folder / "conf"),
            SPARK_CONF_DIR=str(self.folder / "conf"),
        )
        if result.returncode:
            for log in sorted(self.folder.rglob("container_*_000001/stdout")):
                print(log, log.read_text()[-4000:], sep="\n")  # of a driver in cluster mode
        assert not result.returncode, result.stdout[-6000:] + result.stderr[-3000:]
        return result.stdout


@contextlib.contextmanager
def mini_cluster(folder, site=(), spark_defaults=()):
    assert set(psutil.net_if_addrs()) <= {"lo"}, "Hadoop listens everywhere; run make test-hadoop"
    for name in ("bin", "conf"):
        (folder / name).mkdir()
    entries = (
        f"<property><name>{key}</name><value>{escape(str(value))}</value></property>"
        for key, value in {**_SITE, **dict(site)}.items()
    )
    content = f"<configuration>{''.join(entries)}</configuration>"
    for name in ("core", "hdfs", "yarn"):
        (folder / "conf" / f"{name}-site.xml").write_text(content)
    lines = (f"{key} {value}\n" for key, value in (_SPARK_DEFAULTS | dict(spark_defaults)).items())
    (folder / "conf" / "spark-defaults.conf").write_text("".join(lines))
    java, client = f"{JAVA_HOME}/bin/java", f"{folder}/conf:{SPARK_JARS}/*"
    # Maven has no scripts. This is the class that `hdfs dfs` runs.
    shell = shlex.join([java, QUICK_JVM, "-cp", client, "org.apache.hadoop.fs.FsShell"])
    executable(folder / "bin" / "hdfs", f'shift; exec {shell} "$@"')

    servers = [jar for jar in JARS.iterdir() if not jar.name.startswith("bundle")]
    path = os.pathsep.join([client, *map(str, servers)])
    options = [QUICK_JVM, "-Xmx1g", "-Dlog4j2.level=INFO"]
    options += ["--add-opens=java.base/java.lang=ALL-UNNAMED"]
    # Without its native library, YARN runs chmod for each file that it unpacks.
    options += ["-Djdk.lang.Process.launchMechanism=VFORK"]
    with open(folder / "log", "w") as log:
        process = psutil.Popen(
            [java, *options, "-cp", path, "py4j.GatewayServer", str(DEFAULT_PORT)],
            cwd=folder,
            env={"JAVA_HOME": str(JAVA_HOME), "PATH": os.defpath, "LANG": "C.UTF-8"},
            stdout=log,
            stderr=log,
        )
    try:
        eventually(lambda: any(each.status == "LISTEN" for each in process.net_connections()))
        _start()
        yield Cluster(folder)
    finally:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        for data in [*folder.glob("**/*-localDir-*"), *folder.glob("target/test/data/dfs")]:
            shutil.rmtree(data, ignore_errors=True)  # copies of the environment


def _start():
    keeping = GatewayParameters(enable_memory_management=False)  # no call once the JVM has gone
    hadoop = JavaGateway(gateway_parameters=keeping).jvm.org.apache.hadoop
    builder = hadoop.hdfs.MiniDFSCluster.Builder(hadoop.hdfs.HdfsConfiguration())
    builder.nameNodePort(8020).build().waitActive()
    yarn = hadoop.yarn.server.MiniYARNCluster("yarn", 1, 1, 1)
    yarn.init(hadoop.yarn.conf.YarnConfiguration())
    yarn.start()
    eventually(lambda: yarn.waitForNodeManagersToConnect(1000), 120)
