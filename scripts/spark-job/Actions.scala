package org.apache.spark.spillbench

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.sql.{DataFrame, SparkSession}
import org.apache.spark.sql.functions.{col, udf}

/** Executes a job's `plan::action::Action` on its query. */
object Actions {
  def runAction(spark: SparkSession, queries: Queries, job: JsonNode): Unit = {
    val action = job.get("action")
    // A checkpoint is eager, so `buildFrame` writes it.
    val frame = queries.buildFrame(job.get("query"))
    action.get("kind").asText match {
      case "discard" => if (!Sql.writeIfInsert(spark, job.get("query"), frame)) writeToNoopSink(frame)
      case "collect" => frame.collect()
      case "checkpoint" =>
      case "unpersist" => frame.unpersist(blocking = true)
      case "lookup" => runLookup(spark, frame, action.get("entries").asInt, action.get("ship").asText)
    }
  }

  private def writeToNoopSink(frame: DataFrame): Unit = frame.write.format("noop").mode("overwrite").save()

  /** Filters by a lookup table of `entryCount` odd values, so every row passes. */
  private def runLookup(spark: SparkSession, frame: DataFrame, entryCount: Int, distributionMode: String): Unit = {
    val random = new java.util.SplittableRandom(0)
    val table = new Array[Long](entryCount)
    java.util.Arrays.setAll(table, (_ => random.nextLong() | 1): java.util.function.IntToLongFunction)
    def runFilter(predicate: Long => Boolean): Unit = writeToNoopSink(frame.filter(udf(predicate).apply(col("value"))))
    if (distributionMode == "closure") runFilter(value => table((value % entryCount).toInt) != 0)
    else {
      val broadcastTable = spark.sparkContext.broadcast(table)
      runFilter(value => broadcastTable.value((value % entryCount).toInt) != 0)
      broadcastTable.destroy()
    }
  }
}
