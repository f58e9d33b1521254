<!-- The jars that `make test-hadoop` adds to those of PySpark. Nothing is built from this file. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tfspark</groupId>
  <artifactId>hadoop-tests</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <properties>
    <!-- That of PySpark's own hadoop-client-api, in constraints.txt. -->
    <hadoop>3.5.0</hadoop>
  </properties>
  <dependencies>
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-client-minicluster</artifactId>
      <version>${hadoop}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-aws</artifactId>
      <version>${hadoop}</version>
    </dependency>
    <!-- The mini-cluster uses these, and does not declare them. -->
    <dependency>
      <groupId>org.bouncycastle</groupId>
      <artifactId>bcpkix-jdk18on</artifactId>
      <version>1.82</version>
    </dependency>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter-api</artifactId>
      <version>5.13.3</version>
    </dependency>
  </dependencies>
</project>
