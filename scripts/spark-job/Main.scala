package org.apache.spark.spillbench

import java.util.concurrent.TimeUnit

import scala.collection.mutable

import com.fasterxml.jackson.databind.JsonNode
import org.apache.hadoop.fs.Path
import org.apache.spark.SparkConf
import org.apache.spark.deploy.OwnCluster
import org.apache.spark.scheduler.{SparkListener, SparkListenerStageSubmitted, SparkListenerTaskEnd}
import org.apache.spark.spillbench.Json._
import org.apache.spark.sql.SparkSession
import org.apache.spark.util.Utils

/**
 * Runs the application that a JSON file describes (`engine::spark::submission::JobSpec`).
 *
 * The package is under Spark's for access to the memory manager and listener bus. The source compiles with
 * Scala 2.12 against Spark 3.5 and with Scala 2.13 against Spark 4.
 */
object Main {
  private val ExecutorTimeoutSeconds = 300
  private val MaxReportedCauses = 5
  private val RowsPerChecksumPartition = 1000000

  def main(arguments: Array[String]): Unit = {
    if (sys.env.contains("SPILLBENCH_EXIT_WITH_STDIN")) exitOnStdinClose()
    val application = readJson(arguments(0))
    try {
      for (directory <- getOptional(application, "own_cluster_directory"))
        System.setProperty("spark.master", OwnCluster.startCluster(new SparkConf, directory.asText))
      checkCsv(getElements(application.get("csv_checks")))
      if (application.get("measure").asBoolean) measureApplication(application)
      reportChecksums(application)
    } catch {
      case error: Throwable =>
        error.printStackTrace()
        val causes = Iterator.iterate(error)(_.getCause).takeWhile(_ != null).take(MaxReportedCauses)
        reportEvent("error", "message" -> causes.map(_.toString.takeWhile(_ != '\n')).mkString("\nCaused by: "))
        // Spark's non-daemon threads would prevent JVM exit.
        sys.exit(1)
    }
    sys.exit(0)
  }

  /** The stdin pipe closes whenever the parent process exits, so killing the parent leaves no orphan JVM. */
  private def exitOnStdinClose(): Unit = {
    val watcher = new Thread(() => { while (System.in.read() >= 0) {}; sys.exit(1) })
    watcher.setDaemon(true)
    watcher.start()
  }

  /** Compares CSV checksums in a separate SparkContext, so that the check does not affect the measurements. */
  private def checkCsv(checks: List[JsonNode]): Unit = if (checks.nonEmpty) {
    val spark = startSession(new SparkConf().set("spark.eventLog.enabled", "false"))
    awaitExecutors(1)
    for (check <- checks) {
      val (rowCount, digest) = new Answers(spark).computeChecksum(check)
      val expected = check.get("expected")
      if (rowCount != expected.get("rows").asLong || digest != expected.get("digest").asLong)
        throw new IllegalArgumentException(
          s"Spark and spillbench parse the CSV files of `${check.at("/query/name").asText}` differently " +
            s"($rowCount rows in Spark, ${expected.get("rows")} in spillbench). " +
            "Save them as Parquet, or as plain UTF-8 CSV: the header on " +
            "the first line, the same columns in each file, no empty rows and numbers without formatting")
    }
    spark.stop()
  }

  private def measureApplication(application: JsonNode): Unit = {
    val spark = startSession(new SparkConf)
    val context = spark.sparkContext
    val eventLog = context.eventLogDir.map(directory => new Path(new Path(directory), context.applicationId + "*"))
    try {
      awaitExecutors(application.get("executors").asInt)
      runSteps(spark, getElements(application.get("jobs")))
    } finally {
      spark.stop()
      for (destination <- getOptional(application, "copy_event_log_to"); pattern <- eventLog) {
        val fileSystem = pattern.getFileSystem(context.hadoopConfiguration)
        val directory = new Path(new java.io.File(destination.asText).toURI)
        fileSystem.globStatus(pattern).foreach(log => fileSystem.copyToLocalFile(false, log.getPath, directory, true))
      }
    }
    reportEvent("measured")
  }

  private def startSession(conf: SparkConf): SparkSession = {
    Probe.startedExecutors.drainPermits()
    conf.set("spark.plugins", (conf.getOption("spark.plugins").toList :+ classOf[Probe].getName).mkString(","))
    SparkSession.builder().config(conf).getOrCreate()
  }

  /** Waits for `executorCount` executors; otherwise early tasks would all be scheduled on the first one. */
  private def awaitExecutors(executorCount: Int): Unit =
    if (!Probe.startedExecutors.tryAcquire(executorCount, ExecutorTimeoutSeconds, TimeUnit.SECONDS))
      throw new IllegalStateException(
        s"only ${Probe.startedExecutors.availablePermits} of $executorCount executors started " +
          s"in $ExecutorTimeoutSeconds s: the cluster needs capacity for " +
          "spark.executor.instances executors of the scenario's cores and memory")

  private def runSteps(spark: SparkSession, jobs: List[JsonNode]): Unit = {
    val context = spark.sparkContext
    context.setJobGroup("setup", "save bucketed tables")
    val bucketedTables = jobs.flatMap(findNodes(_, "table")).distinct.filter(_.get("table").hasNonNull("buckets"))
    val tableNames = bucketedTables.map(_ => "spillbench_" + java.util.UUID.randomUUID.toString.replace('-', '_'))
    try {
      val savedTables = bucketedTables.zip(tableNames).map { case (node, name) =>
        node -> Tables.saveBucketedTable(spark, node.get("table"), name)
      }
      val queries = new Queries(spark, savedTables.toMap)
      val rdds = new Rdds(spark)
      context.listenerBus.waitUntilEmpty(Long.MaxValue / 2)
      context.addSparkListener(new ProgressListener)
      for ((job, stepIndex) <- jobs.zipWithIndex) {
        context.setJobGroup(stepIndex.toString, getOptional(job, "name").getOrElse(job.get("op")).asText)
        runStep(spark, queries, rdds, job)
      }
    } finally {
      if (!context.isStopped) tableNames.foreach(name => spark.sql(s"DROP TABLE IF EXISTS $name"))
    }
  }

  private def runStep(spark: SparkSession, queries: Queries, rdds: Rdds, job: JsonNode): Unit = {
    reportEvent("step_started")
    val (_, wallMs) =
      Utils.timeTakenMs(getOptional(job, "rdd").fold(Actions.runAction(spark, queries, job))(rdds.runJob(_)))
    spark.sparkContext.listenerBus.waitUntilEmpty(Long.MaxValue / 2)
    val storageInfos = spark.sparkContext.getRDDStorageInfo
    reportEvent(
      "step_finished",
      "wall_ms" -> wallMs,
      "cached_blocks" -> storageInfos.map(_.numCachedPartitions).sum,
      "memory_bytes" -> storageInfos.map(_.memSize).sum,
      "disk_bytes" -> storageInfos.map(_.diskSize).sum)
  }

  /** Computes output checksums in a second SparkContext, without the scenario's tuning, caches or event log. */
  private def reportChecksums(application: JsonNode): Unit = {
    val stepIndexes = getElements(application.get("answer_steps")).map(_.asInt)
    if (stepIndexes.isEmpty) return
    val jobs = application.get("jobs")
    val maxRowCount = findNodes(jobs, "table").map(_.get("table").get("rows").asLong).foldLeft(0L)(_ max _)
    getElements(application.get("tuning_keys")).foreach(key => System.clearProperty(key.asText))
    val conf = new SparkConf()
      .set("spark.eventLog.enabled", "false")
      .set("spark.sql.shuffle.partitions", (maxRowCount / RowsPerChecksumPartition + 2).toString)
      .set("spark.sql.adaptive.enabled", "false")
      .set("spark.sql.autoBroadcastJoinThreshold", "-1")
    val spark = startSession(conf)
    awaitExecutors(1)
    val checksumQueries = new Answers(spark)
    for (stepIndex <- stepIndexes) {
      val (rowCount, digest) = checksumQueries.computeChecksum(jobs.get(stepIndex))
      reportEvent("answer", "step" -> stepIndex, "rows" -> rowCount, "digest" -> digest)
    }
    spark.stop()
  }

  private class ProgressListener extends SparkListener {
    private val progressByStage = mutable.Map.empty[Int, (Int, Int)]

    override def onStageSubmitted(event: SparkListenerStageSubmitted): Unit =
      updateProgress(event.stageInfo.stageId, event.stageInfo.numTasks, 0)

    override def onTaskEnd(event: SparkListenerTaskEnd): Unit =
      for ((taskCount, finishedCount) <- progressByStage.get(event.stageId) if event.taskInfo.successful)
        updateProgress(event.stageId, taskCount, finishedCount + 1)

    private def updateProgress(stageId: Int, taskCount: Int, finishedCount: Int): Unit = {
      progressByStage(stageId) = (taskCount, finishedCount)
      reportEvent("progress", "stage" -> stageId, "tasks" -> taskCount, "finished_tasks" -> finishedCount)
    }
  }
}
